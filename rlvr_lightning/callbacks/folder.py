"""The run's folder, and the names in it."""

from itertools import count
from pathlib import Path
from weakref import WeakKeyDictionary

from lightning.pytorch import Trainer

from rlvr_lightning.errors import UserError

BEST, LAST, MODEL, CONFIG = "best.ckpt", "last.ckpt", "model", "config.yaml"

_folders: WeakKeyDictionary[Trainer, Path] = WeakKeyDictionary()


def new_folder(root: str | Path, name: str) -> Path:
    """Make `root/name-1`, or the next that is free."""
    try:
        Path(root).mkdir(parents=True, exist_ok=True)
        folders = (Path(root, f"{name}-{number}") for number in count(1))
        while True:
            try:
                (folder := next(folders)).mkdir()  # the making is the claim, so two runs cannot share a folder
                return folder
            except FileExistsError:
                continue
    except OSError as error:
        raise UserError(f"Cannot make a folder in {root}: {error.strerror}. Set --trainer.default_root_dir.") from error


def resumed_folder(ckpt_path: str | Path | None) -> Path | None:
    """A run goes on in its own folder from its last.ckpt. From anywhere else it would undo later work."""
    path = Path(ckpt_path or "")
    return path.parent if path.name == LAST and (path.parent / "evaluations").is_dir() else None


def set_run_folder(trainer: Trainer, folder: Path) -> None:
    _folders[trainer] = folder


def run_folder(trainer: Trainer) -> Path:
    """Where this run's files go. Only rank zero writes there, so only it needs the true name."""
    if trainer not in _folders:
        if not trainer.is_global_zero:
            return Path(trainer.default_root_dir)
        resumed = resumed_folder(trainer.ckpt_path) if trainer.state.fn == "fit" else None
        _folders[trainer] = resumed or new_folder(trainer.default_root_dir, "run")
    return _folders[trainer]


def evaluation_folder(run: Path, step: int) -> Path:
    return run / "evaluations" / f"step-{step:06d}"
