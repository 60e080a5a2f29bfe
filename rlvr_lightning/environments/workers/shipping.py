"""Sending Python objects to a worker, where that leaves them as they are.

What a module defines goes by name, and the worker imports that module. Closures, and what a script or a notebook
defines, go by value.
"""

import io
import pickle
import sys
from collections.abc import Callable
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from rlvr_lightning.environments.user_code import folders_of_files, package_of
from rlvr_lightning.errors import brief, is_users_file
from rlvr_lightning.seeds import derive

LIVE = ("torch.nn", "torch.optim", "lightning", "pytorch_lightning")  # a copy would not follow the training


class Unshippable(Exception):
    """Says why the code has to run in the training process."""


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.of_main: dict[str, Any] = {}
        self.modules: dict[str, ModuleType] = {}  # the user's, which the worker will import

    def reducer_override(self, value: Any) -> Any:
        if any(kind.__module__.startswith(LIVE) for kind in type(value).__mro__) or _is_on_device(value):
            raise Unshippable(f"it uses a {type(value).__name__} of this process")
        is_definition = isinstance(value, FunctionType | type)
        module = sys.modules.get(value.__module__) if is_definition else value
        reduced = super().reducer_override(value)
        if module is sys.modules["__main__"]:
            self.of_main |= {value.__qualname__: value} if is_definition else {}
        elif isinstance(module, ModuleType) and is_users_file(getattr(module, "__file__", None)):
            if getattr(module.__spec__, "_initializing", False):  # importing it would start another run
                raise Unshippable(f"{module.__name__} is still being imported")
            self.modules |= {module.__name__: module} if reduced is NotImplemented or not is_definition else {}
        return reduced


def _is_on_device(value: object) -> bool:
    return type(value).__module__.startswith("torch") and getattr(value, "is_cpu", True) is False


def pack(build: Callable[[], Any]) -> bytes:
    file = io.BytesIO()
    pickler = _Pickler(file)
    try:
        pickle.dump(folders_of_files(), file)
        pickler.dump(build)
        pickler.dump((dict(pickler.of_main), {name: _state_of(module) for name, module in pickler.modules.items()}))
    except Unshippable:
        raise
    except Exception as error:  # an open file, a connection, a lock
        raise Unshippable(f"it cannot be copied ({brief(error.__cause__ or error)})") from error
    return file.getvalue()


def unpack(data: bytes) -> Callable[[], Any]:
    file = io.BytesIO(data)
    for folder in pickle.load(file):
        package_of(folder)
    unpickler = pickle.Unpickler(file)
    try:
        build = unpickler.load()
        of_main, states = unpickler.load()
        fresh = {name: _state_of(import_module(name)) for name in states}
    except (Exception, SystemExit) as error:
        raise Unshippable(f"another process cannot load it ({brief(error)})") from error
    vars(sys.modules["__main__"]).update(of_main)  # multiprocessing finds functions there by name
    for name, state in states.items():
        if changed := [key for key in state if state[key] != fresh[name].get(key)]:
            raise Unshippable(f"{name}.{changed[0]} is not what a fresh import gives")
    return build


def _state_of(module: ModuleType) -> dict[str, int]:
    """Enough of its globals to tell whether a program has set one since the import."""
    names = [name for name in vars(module) if not name.startswith(("__", "@"))]
    return {name: derive(_outline(value)) for name in names if not isinstance(value := vars(module)[name], ModuleType)}


def _outline(value: Any, depth: int = 0) -> Any:
    if isinstance(value, str | bytes | int | float | None):
        return value
    if isinstance(value, dict | list | tuple) and depth < 3:
        return [_outline(item, depth + 1) for item in (value.items() if isinstance(value, dict) else value)]
    return len(value) if isinstance(value, set | frozenset) else type(value).__name__
