"""From the entries of `rewards` to functions."""

import importlib.util
import inspect
import math
import pkgutil
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from rlvr_lightning.environments.rewards.calling import Reward, takes_replies
from rlvr_lightning.environments.rewards.ready import READY_MADE
from rlvr_lightning.errors import UserError, brief, require

FORMS = f"Name a ready-made reward ({', '.join(READY_MADE)}), file.py:function or package.module.function."


def foreign_code(init_args: dict[str, Any]) -> list[str]:
    """The rewards in a DataModule's settings that are not ready-made. Nothing is imported."""
    rewards = init_args.get("rewards") or []
    entries = rewards if isinstance(rewards, list | tuple) else [rewards]
    names = [str(entry.get("function", entry) if isinstance(entry, dict) else entry) for entry in entries]
    return [name for name in names if name not in READY_MADE]


def load_rewards(entries: Sequence[Any]) -> list[Reward]:
    require(entries and isinstance(entries, list | tuple), f"Set --data.rewards to a list. {FORMS}")
    files: dict[Path, ModuleType] = {}  # functions from one file share its globals
    rewards = [_load(entry if isinstance(entry, dict) else {"function": entry}, files) for entry in entries]
    names = [reward.name for reward in rewards]
    require(len(set(names)) == len(names), f"The rewards' names repeat: {names}. Give each entry its own `name`.")
    return rewards


def _load(entry: dict[str, Any], files: dict[Path, ModuleType]) -> Reward:
    require(
        "function" in entry and entry.keys() <= {"function", "weight", "args", "name"},
        f"A reward's entry has `function`, and may have `weight`, `args` and `name`. This one has {list(entry)}.",
    )
    given = entry["function"]
    weight = entry.get("weight", 1.0)
    args = entry.get("args")
    require(isinstance(weight, int | float) and math.isfinite(weight), f"The weight of {given} must be a number.")
    require(args is None or isinstance(args, dict), f"The args of {given} must be `name: value` pairs.")
    try:
        if isinstance(given, str) and given in READY_MADE:
            function = READY_MADE[given](**args or {})
            args = None
        else:
            function = _find(given, files) if isinstance(given, str) else given
            if inspect.isclass(function) or (args is not None and not takes_replies(function)):
                function = function(**args or {})
                args = None
        require(callable(function), "it is not a function")
        return Reward(str(entry.get("name") or _name(given)), function, float(weight), args or {})
    except (Exception, SystemExit) as error:
        cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {brief(error)}"
        raise UserError(f"Cannot load the reward {given}: {cause.rstrip('.')}. {FORMS}") from error


def _name(given: Any) -> str:
    if isinstance(given, str):
        return given.replace(":", ".").rpartition(".")[2].removeprefix("get_")
    given = getattr(given, "func", given)  # functools.partial
    return getattr(given, "__name__", type(given).__name__).strip("<_>")


def _find(name: str, files: dict[Path, ModuleType]) -> Any:
    file, _, attribute = name.rpartition(":")
    if not file.endswith(".py"):
        require(not name.endswith(".py") and ("." in name or ":" in name), "the name is incomplete")
        _allow_imports_from(Path.cwd())
        return pkgutil.resolve_name(name)
    path = Path(file).expanduser().resolve()
    if path not in files:
        require(path.is_file(), f"there is no file {path}")
        _allow_imports_from(path.parent)
        spec = importlib.util.spec_from_file_location(f"_rewards_{path.stem}", path)
        assert spec and spec.loader
        files[path] = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(files[path])
    require(hasattr(files[path], attribute), f"the file defines no {attribute!r}")
    return getattr(files[path], attribute)


def _allow_imports_from(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))  # last, so that a user's file hides no installed package
