"""A digest of the code that gives rewards, and of its arguments. Comments, layout and a file's place do not count.

It has to stay the same from run to run, so it leaves out what an object makes for itself, such as a scratch folder.
"""

import ast
import dis
import hashlib
import inspect
import re
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import lru_cache, partial
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from rlvr_lightning.errors import is_users_file
from rlvr_lightning.privacy.keys import holds_key, is_key

MAX_DEPTH = 8
ARGUMENTS = "_arguments_digest"  # where an object may keep the digest of what it was built with
_CODE = FunctionType, MethodType, partial, type
_VALUES = re.Pattern, Fraction, Decimal, Enum, range, bytes
_MUTATORS = ("append", "extend", "add", "update", "setdefault", "pop", "clear", "insert")
_PASSING = re.compile(r"(?i)(.*_)?(url|port|pid|start(ed)?|t0)(_time|_at)?")  # differs from run to run


def digest_of(*parts: Any) -> str:
    """Of plain data, modules, functions, classes and objects."""
    return hashlib.sha256(repr(_Walk().outline(list(parts))).encode(errors="replace")).hexdigest()[:16]


def digest_of_call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """Of the arguments that differ from their defaults, however they are passed."""
    with suppress(TypeError, ValueError):  # the call itself will say what is wrong
        signature = inspect.signature(function)
        given = signature.bind(*args, **kwargs).arguments.items()
        kwargs = {k: v for k, v in given if digest_of(v) != digest_of(signature.parameters[k].default)}
        args = ()
    return digest_of(args, {name: value for name, value in kwargs.items() if not _PASSING.fullmatch(name)})


class _Walk:
    def __init__(self) -> None:
        self.seen: dict[int, object] = {}

    def outline(self, value: Any, name: str = "", depth: int = 0) -> Any:
        if isinstance(value, str):  # a new key does not make a new reward
            return "" if is_key(name, value) or holds_key(value) else value
        if isinstance(value, int | float | None):
            return value
        if isinstance(value, _VALUES):
            return getattr(value, "pattern", None) or repr(value)
        if depth > MAX_DEPTH or id(value) in self.seen:
            return None
        inner = partial(self.outline, depth=depth + 1)
        if isinstance(value, dict):
            return sorted((repr(inner(key)), repr(inner(item, str(key)))) for key, item in value.items())
        if isinstance(value, list | tuple):
            return [inner(item, name) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(repr(inner(item)) for item in value)
        self.seen[id(value)] = value
        if isinstance(value, ModuleType):
            return _sources_of(value.__name__, getattr(value, "__file__", None))
        if isinstance(value, partial):
            return inner([value.func, value.args, value.keywords])
        if isinstance(value, MethodType):
            return inner([value.__name__, value.__self__])
        if isinstance(value, FunctionType):
            return [value.__qualname__, *self._function(value, depth)]
        if isinstance(value, type):
            return [value.__name__, *(self._class(kind, depth) for kind in value.__mro__ if _is_users_class(kind))]
        own = getattr(value, "__dict__", {})
        if ARGUMENTS in own:
            return inner([type(value), own[ARGUMENTS], {k: v for k, v in own.items() if isinstance(v, _CODE)}])
        return inner([type(value), _settings({k: v for k, v in own.items() if k[0] != "_" or "wrap" in k}, False)])

    def _function(self, function: FunctionType, depth: int) -> list[Any]:
        steps = [step for code in _codes(function.__code__) for step in dis.get_instructions(code)]
        used = {}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):
                used[name] = cell.cell_contents
        body: Any = _sources_of(function.__module__, function.__code__.co_filename)
        if not body and (function.__module__ == "__main__" or is_users_file(function.__code__.co_filename)):
            body = [(step.opname, _argument(step.argval)) for step in steps]  # the rest of a script may change freely
            body.append(self.outline([function.__defaults__, function.__kwdefaults__], depth=depth + 1))
            used |= {s.argval: function.__globals__.get(s.argval) for s in steps if s.opname == "LOAD_GLOBAL"}
        changing = set(_changed_by(steps))
        return [body, self.outline(_settings({k: v for k, v in used.items() if k not in changing}), depth=depth + 1)]

    def _class(self, kind: type, depth: int) -> Any:
        own = {name: getattr(item, "__func__", item) for name, item in vars(kind).items() if name[:2] != "__"}
        own |= {"call": vars(kind).get("__call__"), "init": vars(kind).get("__init__")}
        return _sources_of(kind.__module__, _file_of(kind)) or self.outline(_settings(own, False), depth=depth + 1)


def _changed_by(steps: list[dis.Instruction]) -> Iterator[str]:
    """The names of a function's counters, caches and logs."""
    for place, step in enumerate(steps):
        following = steps[place + 1 : place + 4]
        if step.opname in ("STORE_GLOBAL", "STORE_DEREF") or (
            step.opname in ("LOAD_GLOBAL", "LOAD_DEREF")
            and (following[0].argval in _MUTATORS or any(each.opname == "STORE_SUBSCR" for each in following))
        ):
            yield step.argval


def _settings(values: dict[str, Any], with_containers: bool = True) -> dict[str, Any]:
    """Those that look like settings. An object's lists and dicts may as well be its state."""
    kinds = str, int, float, tuple, frozenset, *_CODE, *_VALUES
    containers = (list, dict, set, Namespace, SimpleNamespace) if with_containers else ()
    return {
        name: value
        for name, value in values.items()
        if (isinstance(value, kinds + containers) or is_dataclass(value))
        and not (_PASSING.fullmatch(name) or (isinstance(value, str) and value.startswith(tempfile.gettempdir())))
    }


def _file_of(kind: type) -> str | None:
    return getattr(sys.modules.get(kind.__module__), "__file__", None)


def _is_users_class(kind: type) -> bool:
    return kind.__module__ == "__main__" or is_users_file(_file_of(kind))


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in filter(inspect.iscode, code.co_consts):
        yield from _codes(constant)


def _argument(value: object) -> str:
    return "" if inspect.iscode(value) else repr(sorted(map(repr, value)) if isinstance(value, frozenset) else value)


def _sources_of(module: str | None, file: str | None) -> list[str]:
    """The code of one of the user's modules, and of the others that it imports, at its top or within a function."""
    found = {}
    waiting = [Path(file).resolve()] if file and module != "__main__" and is_users_file(file) else []
    while waiting:
        if (path := waiting.pop()) not in found and path.is_file():
            imports, found[path] = _parsed(path.read_bytes())
            waiting += _imported(imports, path)
    return sorted(found.values())


@lru_cache(256)
def _parsed(source: bytes) -> tuple[list[ast.Import | ast.ImportFrom], str]:
    with suppress(SyntaxError, ValueError):  # its import will say so
        tree = ast.parse(source)
        return [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)], ast.unparse(tree)
    return [], ""


def _imported(imports: list[ast.Import | ast.ImportFrom], path: Path) -> Iterator[Path]:
    folders = (Path(folder).absolute() for folder in sys.path)
    roots = [path.parent, *(folder for folder in folders if is_users_file(str(folder / "_")))]
    for node in imports:
        package = getattr(node, "module", None) or ""
        level = getattr(node, "level", 0)
        for name in filter(None, [package, *(f"{package}.{alias.name}" for alias in node.names)]):
            if not level and _is_installed(name):
                continue
            for root in path.parents[level - 1 : level] if level else roots:
                module = root.joinpath(*filter(None, name.split(".")))
                files = (file.resolve() for file in (Path(f"{module}.py"), module / "__init__.py") if file.is_file())
                yield from (file for file in files if is_users_file(str(file)))


def _is_installed(name: str) -> bool:
    """Python then imports that, and not a copy beside the user, such as the checkout that it was installed from."""
    with suppress(ImportError, ValueError):
        spec = find_spec(name.strip(".").partition(".")[0])
        return bool(spec and spec.origin and not is_users_file(spec.origin))
    return False
