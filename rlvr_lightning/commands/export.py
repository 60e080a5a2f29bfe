"""rlvr-lightning export"""

import tempfile
from pathlib import Path
from typing import Any

import transformers
from jsonargparse import ArgumentParser

from rlvr_lightning.errors import UserError, require
from rlvr_lightning.files import replacing
from rlvr_lightning.runs import hub
from rlvr_lightning.runs.checkpoints import KEY
from rlvr_lightning.runs.export import check_export, export, is_replaceable, write_manifest
from rlvr_lightning.runs.stored import open_checkpoint, stored_config
from rlvr_lightning.workflows.settings import parse, plain_parser


def make_parser() -> ArgumentParser:
    parser = plain_parser("export")
    parser.add_argument("--ckpt_path", type=str, required=True, help="A path, or hf://OWNER/REPO/last.ckpt.")
    parser.add_argument("--output", type=str | None, help="A new or empty folder, or an earlier export to replace.")
    parser.add_argument("--adapter", action="store_true", help="Write the LoRA adapter alone, not the merged model.")
    parser.add_argument("--space", action="store_true", help="Write a folder that is ready to be a Hugging Face Space.")
    parser.add_argument("--push", type=str | None, help="Push to this Hub repo, OWNER/NAME.")
    parser.add_argument("--public", action="store_true", help="Let that repo be public.")
    parser.add_argument("--model_name_or_path", type=str | None, help="Where a LoRA run's base model is now.")
    parser.add_argument("--trust_checkpoint", action="store_true", help="Run the code that the checkpoint names.")
    return parser


def main(argv: list[str]) -> None:
    given = parse(make_parser(), argv)
    transformers.logging.disable_progress_bar()
    require(given.output or given.push, "Give --output DIR, --push OWNER/NAME, or both.")
    require(not (given.space and (given.adapter or given.push)), "--space goes with neither --adapter nor --push.")
    output = Path(given.output).resolve() if given.output else None
    require(
        output is None or (output != Path.cwd() and is_replaceable(output)),
        f"{given.output} is in use, or holds files that no export wrote. Give a new folder as --output.",
    )
    _, checkpoint = open_checkpoint(given.ckpt_path)
    check_export(checkpoint, given.adapter, given.model_name_or_path, given.trust_checkpoint)
    repo_id = hub.open_repo(given.push, not given.public, "--public") if given.push else None
    with tempfile.TemporaryDirectory() as scratch:
        folder = output or Path(scratch, "model")
        if given.space:
            _space(checkpoint, folder, given)
        else:
            export(checkpoint, folder, given.adapter, repo_id, given.model_name_or_path, given.trust_checkpoint)
        if output:
            print(f"Wrote {given.output}", flush=True)
        if repo_id:
            try:
                hub.upload(folder, repo_id, f"Weights of step {checkpoint['global_step']}")
            except Exception as error:
                raise UserError(f"The push to {repo_id} failed: {hub.reason(error)}. Run the command again.") from error
            print(f"Pushed to {repo_id}")


def _space(checkpoint: dict[str, Any], folder: Path, given: Any) -> None:
    from rlvr_lightning.runs.space import write_space

    record = checkpoint[KEY]  # a Space plays with the stored settings, which an exported model has no use for
    record["config"] = stored_config(checkpoint, given.ckpt_path, "export", given.trust_checkpoint)
    record["base"] = given.model_name_or_path or record["base"]
    with replacing(folder) as draft:
        write_space(checkpoint, draft, given.trust_checkpoint)
        write_manifest(draft)
