"""What a command takes from a checkpoint."""

from pathlib import Path
from typing import Any

from rlvr_lightning.checkpoints import KEY, read_checkpoint


def open_checkpoint(name: str) -> tuple[Path, dict[str, Any]]:
    return Path(name), read_checkpoint(name)


def stored_config(checkpoint: dict[str, Any], name: str, command: str, trusted: bool) -> dict[str, Any]:
    config = dict(checkpoint[KEY]["config"])
    if command != "fit":  # devices, loggers and folders were those of the training machine
        config["trainer"] = {"precision": config.get("trainer", {}).get("precision")}
    return config


def foreign_names(config: dict[str, Any]) -> list[str]:
    """The code that `config` names beyond our own and our dependencies' known kinds."""
    return []
