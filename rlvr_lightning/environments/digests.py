"""A digest of the code that gives rewards. Comments, layout and the place of a file do not count."""

import ast
import dis
import hashlib
import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType
from typing import Any

from rlvr_lightning.errors import is_users_file
from rlvr_lightning.privacy.keys import holds_key, is_key

MAX_DEPTH = 8


def digest_of(*parts: Any) -> str:
    """Of plain data, functions, classes, and objects with their plain attributes."""
    return hashlib.sha256(repr(_Walk().outline(list(parts))).encode(errors="replace")).hexdigest()[:16]


class _Walk:
    def __init__(self) -> None:
        self.seen: dict[int, object] = {}

    def outline(self, value: Any, name: str = "", depth: int = 0) -> Any:
        if isinstance(value, str):  # a new key does not make a new reward
            return "" if is_key(name, value) or holds_key(value) else value
        if isinstance(value, int | float | None):
            return value
        if depth > MAX_DEPTH or id(value) in self.seen:
            return None
        inner = partial(self.outline, depth=depth + 1)
        if isinstance(value, dict):
            return sorted((repr(inner(key)), repr(inner(item, str(key)))) for key, item in value.items())
        if isinstance(value, list | tuple):
            return [inner(item, name) for item in value]
        self.seen[id(value)] = value
        if isinstance(value, partial):
            return inner([value.func, value.args, value.keywords])
        if isinstance(value, MethodType):
            return inner([value.__name__, value.__self__])
        if isinstance(value, FunctionType):
            return [value.__qualname__, *self._function(value, depth)]
        if isinstance(value, type):
            return [
                [kind.__name__, self._class(kind, depth)] for kind in value.__mro__[:-1] if not _is_librarys(kind)
            ] or [value.__name__]
        public = {key: item for key, item in getattr(value, "__dict__", {}).items() if key[0] != "_" or "wrap" in key}
        return inner([type(value), _constants(public)])

    def _function(self, function: FunctionType, depth: int) -> list[Any]:
        codes = list(_codes(function.__code__))
        steps = [step for code in codes for step in dis.get_instructions(code)]
        changing = {
            step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")
        }  # such as a counter
        used = {}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):
                used[name] = cell.cell_contents
        if _has_own_file(function.__module__, function.__code__.co_filename):
            body: Any = _sources(Path(function.__code__.co_filename))
        elif function.__module__ == "__main__" or is_users_file(function.__code__.co_filename):
            body = [(step.opname, _argument(step.argval)) for step in steps]  # the rest of a script may change freely
            used |= {
                step.argval: function.__globals__.get(step.argval) for step in steps if step.opname == "LOAD_GLOBAL"
            }
            body.append(self.outline([function.__defaults__, function.__kwdefaults__], depth=depth + 1))
        else:
            body = None
        return [body, self.outline(_constants({k: v for k, v in used.items() if k not in changing}), depth=depth + 1)]

    def _class(self, kind: type, depth: int) -> Any:
        file = getattr(sys.modules.get(kind.__module__), "__file__", None)
        if _has_own_file(kind.__module__, file):
            return _sources(Path(str(file)))
        own = {name: getattr(item, "__func__", item) for name, item in vars(kind).items() if name[:2] != "__"}
        return self.outline(_constants(own | {"call": vars(kind).get("__call__")}), depth=depth + 1)


def _constants(values: dict[str, Any]) -> dict[str, Any]:
    """Not lists and dicts, which may be a cache or a log that grows as the run goes on."""
    kinds = str, int, float, tuple, FunctionType, MethodType, partial, type
    return {name: value for name, value in values.items() if isinstance(value, kinds) and not name.endswith("url")}


def _is_librarys(kind: type) -> bool:
    return kind.__module__ != "__main__" and not is_users_file(
        getattr(sys.modules.get(kind.__module__), "__file__", None)
    )


def _has_own_file(module: str | None, file: str | None) -> bool:
    return module != "__main__" and is_users_file(file) and Path(str(file)).is_file()


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in filter(inspect.iscode, code.co_consts):
        yield from _codes(constant)


def _argument(value: object) -> str:
    return "" if inspect.iscode(value) else repr(sorted(map(repr, value)) if isinstance(value, frozenset) else value)


def _sources(file: Path) -> list[str]:
    """A file's code, and that of the user's other files which it imports, at its top or within a function."""
    found = {}
    waiting = [file.resolve()]
    while waiting:
        if (path := waiting.pop()) not in found:
            try:
                tree = ast.parse(path.read_bytes())
            except (SyntaxError, ValueError):  # its import will say so
                tree = ast.Module([], [])
            found[path] = ast.unparse(tree)
            waiting += _imported(tree, path)
    return sorted(found.values())


def _imported(tree: ast.AST, path: Path) -> Iterator[Path]:
    roots = [
        path.parent,
        *(Path(folder).absolute() for folder in sys.path if is_users_file(str(Path(folder, "_").absolute()))),
    ]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package = getattr(node, "module", None) or ""
            level = getattr(node, "level", 0)
            for name in package, *(f"{package}.{alias.name}" for alias in node.names):
                for root in path.parents[level - 1 : level] if level else roots:
                    module = root.joinpath(*filter(None, name.split(".")))
                    for file in Path(f"{module}.py"), module / "__init__.py":
                        if name and file.is_file() and is_users_file(str(file.resolve())):
                            yield file.resolve()
