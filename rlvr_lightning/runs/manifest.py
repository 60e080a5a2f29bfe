"""Folders that a command writes whole, and the list in each that tells its own files from the user's."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from rlvr_lightning.errors import log
from rlvr_lightning.files import file_digest, link, replacing, write_json

MANIFEST = "exported_files.json"


@contextmanager
def rewriting(folder: Path) -> Iterator[Path]:
    """Like `replacing`, for a folder. Files that the user has added stay, and edited ones stay under a new name."""
    with replacing(folder) as draft:
        yield draft
        write_json(draft / MANIFEST, {name: file_digest(draft / name) for name in _files(draft)})
        for name in users_files(folder):
            kept = _free_name(draft / name)
            kept.parent.mkdir(parents=True, exist_ok=True)
            source = folder / name
            shutil.copy2(source, kept, follow_symlinks=False) if source.is_symlink() else link(source, kept)
            if kept.name != source.name:
                log.warning(f"{source} was not as it had been written. It is kept as {kept.name}.")


def users_files(folder: Path) -> list[str]:
    """Those that no command has written, or that have been changed since."""
    try:
        written = json.loads((folder / MANIFEST).read_bytes())
        if isinstance(written, list):  # of names alone, written after the files
            time = (folder / MANIFEST).stat().st_mtime_ns
            return [
                name for name in _files(folder) if name not in written or (folder / name).lstat().st_mtime_ns > time
            ]
        return [name for name in _files(folder) if name not in written or written[name] != file_digest(folder / name)]
    except (OSError, TypeError, ValueError):
        return _files(folder)


def is_replaceable(folder: Path) -> bool:
    """Whether `folder` is new, empty, or just as a command has left it."""
    return not users_files(folder) if folder.is_dir() else not folder.exists()


def _files(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted({path.relative_to(folder).as_posix() for path in paths} - {MANIFEST})


def _free_name(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.edited-{number}") if number else path for number in count())
    return next(name for name in names if not name.exists())
