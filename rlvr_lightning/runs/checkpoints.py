"""The checkpoint file: Lightning's own dict, with one more entry that lets it stand alone."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.plugins.io import TorchCheckpointIO

from rlvr_lightning.errors import UserError, brief, require
from rlvr_lightning.files import replacing

KEY = "rlvr_lightning"
FORMAT = 1
RECORD = {"config": dict, "base": str, "blueprint": dict, "origin": dict, "stop_ids": list, "trust_remote_code": bool}

_SECRET_NAME = re.compile(
    r"(?i)(.*[_-])?(api[_-]?key|secret|password|authorization|credentials?|(access|private|secret)[_-]key"
    r"|(access|api|auth|bearer|hf|hub|session)[_-]?token)|token"
)
_SECRET_TEXT = re.compile(
    r"(?<=://)[^\s/]+@|(?<=[?&])(?i:[\w-]*(key|token|secret|password|sig|signature|credential))=[^\s&]*"
    r"|\bhf_[A-Za-z0-9]{30,}|\bsk-[\w-]{0,200}[A-Za-z0-9]{20}[\w-]*"
)


def without_secrets(value: Any) -> Any:
    """Plain data less the texts named like a key, the credentials in URLs, and Hub or OpenAI tokens anywhere."""
    if isinstance(value, dict):
        secret = [key for key, item in value.items() if isinstance(item, str) and _SECRET_NAME.fullmatch(str(key))]
        return {key: without_secrets(item) for key, item in value.items() if key not in secret}
    if isinstance(value, list):
        return list(map(without_secrets, value))
    return _SECRET_TEXT.sub("", value) if isinstance(value, str) else value


def plain_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `values` that are JSON, since an object would stop the checkpoint from loading safely."""
    kept = {}
    for name, value in values.items():
        try:
            kept[name] = json.loads(json.dumps(str(value) if isinstance(value, Path) else value))
        except TypeError:
            continue
    return without_secrets(kept)


def spec_of(part: LightningModule | LightningDataModule) -> dict[str, Any]:
    """The config section that would build `part` again."""
    return {"class_path": f"{type(part).__module__}.{type(part).__qualname__}", "init_args": plain_values(part.hparams)}


def read_checkpoint(path: str | Path, mmap: bool = True) -> dict[str, Any]:
    """Load tensors and plain data, never objects. With `mmap`, tensors stay on disk until they are used."""
    require(Path(path).is_file(), f"There is no checkpoint {path}. Give the path of a run's best.ckpt or last.ckpt.")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except Exception as error:  # a damaged archive or pickle can raise nearly anything
        raise UserError(
            f"Cannot read {path}: it is truncated, damaged, or holds more than tensors and plain data. "
            "Copy it again, or use the run's other checkpoint."
        ) from error
    record = checkpoint.get(KEY) if isinstance(checkpoint, dict) else None
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        raise UserError(f"{path} was not written by rlvr-lightning. For a model, use --model.model_name_or_path.")
    require(
        record["format"] <= FORMAT,
        f"{path} has checkpoint format {record['format']}, from rlvr-lightning {record.get('version')}. "
        f"This version reads up to format {FORMAT}: upgrade rlvr-lightning.",
    )
    odd = [key for key, kind in RECORD.items() if not isinstance(record.get(key), kind)]
    odd += [key for key in ("state_dict", "global_step", "callbacks") if key not in checkpoint]
    require(not odd, f"{path} is damaged: it lacks {', '.join(odd)}. Use the run's other checkpoint.")
    return checkpoint


class CheckpointFiles(TorchCheckpointIO):
    """Lightning's own builds the whole file in memory first, and its move into place can cross file systems."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        try:
            with replacing(path) as draft, draft.open("wb") as file:
                torch.save(checkpoint, file)
        except (OSError, RuntimeError) as error:  # torch reports a failed write as the latter
            raise UserError(
                f"Cannot write {path}: {brief(error.__context__ or error)}. The earlier checkpoints are intact. "
                "Free some disk space, then resume with --ckpt_path."
            ) from error

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        return read_checkpoint(path, mmap=False)  # a resumed run replaces the file
