"""The shipped configs, found by name from any folder."""

from difflib import get_close_matches
from pathlib import Path

from rlvr_lightning.errors import UserError

_HERE = Path(__file__).parent
# The wheel carries a copy here. In a clone they are at the top level.
FOLDER = _HERE if (_HERE / "quickstart.yaml").exists() else _HERE.parents[1] / "configs"


def shipped() -> list[str]:
    return sorted(path.name for path in FOLDER.glob("*.yaml"))


def find_config(name: str) -> Path:
    """A file at that path, or else the shipped config of that name."""
    for path in Path(name), FOLDER / name, FOLDER / f"{name}.yaml":
        if path.is_file():
            return path
    [nearest] = get_close_matches(name, shipped(), n=1, cutoff=0.75) or ["quickstart.yaml"]
    raise UserError(
        f"There is no config {name}. Give a path, or a shipped one such as {nearest}. rlvr-lightning --help lists them."
    )
