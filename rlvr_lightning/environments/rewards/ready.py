"""The ready-made rewards. Each gives 1 or 0."""

import os
import re
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any

from rlvr_lightning.environments.cells import find_column
from rlvr_lightning.environments.tags import last_block
from rlvr_lightning.environments.worker import Failure, Worker
from rlvr_lightning.errors import UserError, import_extra, require

ANSWER_COLUMNS = ("answer", "ground_truth", "solution")
MAX_DIGITS = 100
MAX_MATH_CHARS = 2000
MATH_SECONDS = 30  # behind Math-Verify's own alarms, which C code does not heed

_NUMBER = re.compile(
    r"(?:(?<![\w)])-)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:/\d+|(?:\.\d+)?(?:[eE][-+]?\d+)?)|(?<![\w.])\.\d+)",
    re.ASCII,
)
_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")


def ground_truth(row: dict[str, Any], column: str | None = None) -> Any:
    """A row's right answer, from `column`, or else from verl's place for it or a column with a usual name."""
    if column is None and isinstance(verl := row.get("reward_model"), dict) and "ground_truth" in verl:
        return verl["ground_truth"]
    names = (column,) if column else ANSWER_COLUMNS
    if (found := find_column(row, *names)) is None:
        raise UserError(f"the row has no {' or '.join(names)} column, only {list(row)}. Add or rename one.")
    return row[found]


def final_answer(reply: str, tag: str) -> str:
    """The last tagged block, or else the whole reply; within that, the last `\\boxed{}` if there is one."""
    block = last_block(reply, tag)
    text = reply if block is None else block
    _, boxed, rest = text.rpartition("\\boxed{")
    depth = 1
    for brace in re.finditer("[{}]", rest if boxed else ""):
        depth += 1 if brace.group() == "{" else -1
        if depth == 0:
            return rest[: brace.start()].strip()
    return text.strip()


class ReadyMade:
    """Judges one reply to one row."""

    def check(self, row: dict[str, Any]) -> None:
        """Refuse a row that could not be judged, while the file is being read."""

    def __call__(self, reply: str, row: dict[str, Any]) -> bool | None:
        raise NotImplementedError


class AnswerReward(ReadyMade):
    def __init__(self, column: str | None = None, tag: str = "answer") -> None:
        self.column = column
        self.tag = tag

    def check(self, row: dict[str, Any]) -> None:
        self.expected(row)

    def expected(self, row: dict[str, Any]) -> str:
        value = ground_truth(row, self.column)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        usable = isinstance(value, str | int | float) and value == value
        text = str(value).rpartition("\n#### ")[2].strip() if usable else ""  # GSM8K puts its working first
        require(text, "the answer is empty, or is neither text nor a number. Fill it in, or remove the row.")
        return text


class ExactMatch(AnswerReward):
    def __init__(self, column: str | None = None, tag: str = "answer", ignore_case: bool = False) -> None:
        super().__init__(column, tag)
        self.ignore_case = ignore_case

    def __call__(self, reply: str, row: dict[str, Any]) -> bool:
        answer = final_answer(reply, self.tag)
        expected = self.expected(row)
        return answer.casefold() == expected.casefold() if self.ignore_case else answer == expected


class Number(AnswerReward):
    def __init__(self, column: str | None = None, tag: str = "answer", tolerance: float = 0.0) -> None:
        super().__init__(column, tag)
        require(tolerance >= 0, "tolerance must be 0 or more.")
        self.tolerance = Fraction(str(tolerance))

    def check(self, row: dict[str, Any]) -> None:
        self._target(row)

    def _target(self, row: dict[str, Any]) -> Fraction:
        text = _plain(self.expected(row)).removeprefix("+")
        if not _NUMBER.fullmatch(text) or (value := _value(text)) is None:
            raise UserError(f"the answer {text[:40]!r} is not a number such as -1234.5 or 1/2. Fix it.")
        return value

    def __call__(self, reply: str, row: dict[str, Any]) -> bool:
        numbers = _NUMBER.findall(_plain(final_answer(reply, self.tag)))
        value = _value(numbers[-1]) if numbers else None
        return value is not None and abs(value - self._target(row)) <= self.tolerance


def _plain(text: str) -> str:
    return _FRACTION.sub(r"\1/\2", text.replace("\N{MINUS SIGN}", "-").replace("$", ""))


def _value(text: str) -> Fraction | None:
    if len(text) > MAX_DIGITS or len(text.lower().partition("e")[2]) > 4:
        return None
    try:
        return Fraction(text.replace(",", ""))
    except ZeroDivisionError:
        return None


class TagFormat(ReadyMade):
    def __init__(self, tags: Sequence[str] = ("think", "answer")) -> None:
        require(tags and not isinstance(tags, str), "tags must be a list, such as [think, answer].")
        self.markers = [marker for tag in tags for marker in (f"<{tag}>", f"</{tag}>")]

    def __call__(self, reply: str, row: dict[str, Any]) -> bool:
        parts = re.split(f"({'|'.join(map(re.escape, self.markers))})", reply)
        outside = parts[::4]
        inside = parts[2::4]
        return parts[1::2] == self.markers and all(map(str.strip, inside)) and not any(map(str.strip, outside))


class MathVerify(AnswerReward):
    def __init__(self, column: str | None = None, tag: str = "answer") -> None:
        super().__init__(column, tag)
        import_extra("math_verify", "math")

    def __call__(self, reply: str, row: dict[str, Any]) -> bool | None:
        answer = final_answer(reply, self.tag)
        if answer != reply.strip():
            answer = _as_math(answer)
        return _judge_math(_as_math(self.expected(row)), answer[-MAX_MATH_CHARS:])


def _as_math(text: str) -> str:
    """Math-Verify finds LaTeX only between delimiters."""
    return text if any(mark in text for mark in ("$", "\\boxed", "\\(", "\\[")) else f"${text}$"


@lru_cache(4096)  # a group often repeats its answer, and a slow one costs seconds
def _judge_math(expected: str, answer: str) -> bool | None:
    try:
        return _math_worker(os.getpid())(expected, answer)
    except Failure:  # a reply must not be able to stop a run
        return False


@cache
def _math_worker(process: int) -> Worker:
    return Worker(_equivalent, MATH_SECONDS)


def _equivalent(expected: str, answer: str) -> bool | None:
    library = import_extra("math_verify", "math")
    target = library.parse(expected)
    return bool(library.verify(target, library.parse(answer))) if target else None


READY_MADE: dict[str, Callable[..., ReadyMade]] = {
    "exact_match": ExactMatch,
    "number": Number,
    "tag_format": TagFormat,
    "math_verify": MathVerify,
}
