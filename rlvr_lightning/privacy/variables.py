"""Settings that name an environment variable in place of their value: `${env:NAME}`."""

import os
import re
from collections.abc import Callable
from typing import Any

from rlvr_lightning.errors import require
from rlvr_lightning.privacy.keys import holds_key, is_key, remember_keys

VARIABLE = re.compile(r"\$\{env:(\w+)\}")
OWN_PREFIX = "RLVR_"  # of the variables that stand for values which were left out
PROMPTS = ("system_prompt", "hint")  # text for the model, which is used as it is written

Path = tuple[str | int, ...]

_expanded: dict[str, str] = {}  # from a value to the setting's text that gave it


def map_values(value: Any, change: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """Plain data, with `change(path, leaf)` in the place of each leaf."""
    if isinstance(value, dict):
        return {key: map_values(item, change, (*path, key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_values(item, change, (*path, place)) for place, item in enumerate(value)]
    return change(path, value)


def name_of(path: Path) -> str:
    """The innermost name on a path. The items of a list go by the list's."""
    return next((key for key in reversed(path) if isinstance(key, str)), "")


def flag_of(path: Path) -> str:
    parts = [f"[{key}]" if isinstance(key, int) else f".{key}" for key in path if key != "init_args"]
    return "".join(parts).lstrip(".")


def stand_in(path: Path) -> str:
    """What is stored for a value that is left out."""
    words = re.findall("[A-Z0-9]+", flag_of(path).upper())
    return f"${{env:{OWN_PREFIX}{'_'.join(words)}}}"


def variables_in(path: Path, value: Any) -> list[str]:
    if not isinstance(value, str) or (name_of(path) in PROMPTS and not VARIABLE.fullmatch(value)):
        return []
    return VARIABLE.findall(value)


def expanded(path: Path, value: Any) -> Any:
    """One setting, with its variables' values."""
    names = variables_in(path, value)
    for name in names:
        why = "was left out when the run was saved" if name.startswith(OWN_PREFIX) else "names a variable that is unset"
        require(name in os.environ, f"The setting {flag_of(path)} {why}. Give it again, or set the variable {name}.")
        remember_keys(os.environ[name], "key")
    if not names:
        return value
    text = VARIABLE.sub(lambda match: os.environ[match[1]], value)
    _expanded[text] = value
    return text


def as_written(value: Any) -> Any:
    """An object's arguments, with variables where the settings named them."""
    return map_values(value, lambda _, leaf: _expanded.get(leaf, leaf) if isinstance(leaf, str) else leaf)


def without_keys(settings: Any, path: Path = ()) -> Any:
    """Settings to store. A value that is a key, or holds one, is left out whole, so that none is ever altered."""

    def stored(path: Path, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        is_secret = holds_key(VARIABLE.sub("", value)) or (is_key(name_of(path), value) and not VARIABLE.search(value))
        return stand_in(path) if is_secret else value

    return map_values(settings, stored, path)
