"""Requests to the Hugging Face Hub. The token comes from `hf auth login` or HF_TOKEN, and is never a setting."""

from pathlib import Path

from huggingface_hub import HfApi, get_token
from huggingface_hub.utils import validate_repo_id

from rlvr_lightning.errors import UserError, brief, require
from rlvr_lightning.runs.checkpoints import without_secrets

SCHEME = "hf://"
# An earlier push's files that loaders would prefer to the new ones. A repo's other files are left alone.
STALE = ["config.json", "model*.safetensors*", "adapter_config.json", "adapter_model.safetensors", "metrics.json"]


def reason(error: BaseException) -> str:
    return without_secrets(brief(error)).rstrip(".")


def check_name(repo_id: str) -> None:
    try:
        validate_repo_id(repo_id)
    except ValueError as error:
        raise UserError(f"{without_secrets(repo_id)!r} is not a name for a Hub repo. Use OWNER/NAME.") from error


def open_repo(repo_id: str, private: bool, public_flag: str) -> str:
    """Make the repo if it is new, check that it can be pushed to, and return its full name."""
    check_name(repo_id)
    require(get_token(), "Pushing to the Hub needs a token with write access. Run `hf auth login`, or set HF_TOKEN.")
    api = HfApi()
    try:
        repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
        api.auth_check(repo_id, write=True)
        is_private = api.repo_info(repo_id).private
    except Exception as error:  # the client's own errors, and those of whichever HTTP library it uses
        raise UserError(
            f"Cannot push to {repo_id}: {reason(error)}. Check the name, your token's write access and the network."
        ) from error
    require(is_private or not private, f"{repo_id} is public. Add {public_flag} to push there, or name another repo.")
    return repo_id


def upload(folder: Path, repo_id: str, message: str) -> None:
    """One commit, so that the repo never holds a part of a push."""
    HfApi().upload_folder(repo_id=repo_id, folder_path=folder, commit_message=message, delete_patterns=STALE)


def download(name: str) -> Path:
    """The local copy of hf://OWNER/REPO/FILE, or of hf://OWNER/REPO@REVISION/FILE."""
    parts = name.removeprefix(SCHEME).split("/", 2)
    require(len(parts) == 3 and all(parts), "A checkpoint on the Hub is named hf://OWNER/REPO/FILE, such as last.ckpt.")
    repo, _, revision = parts[1].partition("@")
    try:
        return Path(HfApi().hf_hub_download(f"{parts[0]}/{repo}", parts[2], revision=revision or None)).resolve()
    except Exception as error:
        raise UserError(
            f"Cannot download {name}: {reason(error)}. Check the name. A private repo needs `hf auth login`."
        ) from error
