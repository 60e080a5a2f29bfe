"""Mistakes that the user can fix, and notices that they should see."""

import importlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

log = logging.getLogger("rlvr_lightning")
OUT_OF_MEMORY = "Out of memory"


class UserError(ValueError):
    """Names a cause and its fix. Commands print it without a traceback and exit with code 2."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"This needs {module}. In the project's folder, run: pip install '.[{extra}]'") from error


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(x in str(error) for x in ("out of memory", "can't allocate memory"))


@contextmanager
def memory_advice(phase: str, advice: str) -> Iterator[None]:
    """If memory runs out, note on the error where and what to do. It keeps its type, for programs that catch it."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            error.add_note(f"{OUT_OF_MEMORY} {phase}. {advice}")
        raise


def brief(error: BaseException) -> str:
    """The first line of another library's error, to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def printable(text: str) -> str:
    """Spell out control characters, so that a model's or a file's text cannot drive the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)
