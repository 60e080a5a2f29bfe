"""Telling the columns that make a task from those that only number or file it, such as `idx` and `split`.

Two rows that differ only in the latter are one task, and must not be in both the training and the dev set.
"""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import Any

from rlvr_lightning.environments.cells import column_name, find_column

Row = Mapping[str, Any]

PROMPTS = ("prompt", "question", "problem", "messages", "query", "instruction")
MANY = 10  # distinct prompts, which show that the prompt is the task and not an opening that all rows share
_BUNDLES = ("extra_info", "info", "meta", "metadata")
_NAMES = re.compile(
    r"(_*(row|line|example|sample|task|problem|question|item|record|data|orig(inal)?)?_?(u?u?id|idx|index|no)(_level_\d)?_*"
    r"|row|row_num(ber)?|line_num(ber)?|unnamed.*|(data_?)?(split|set|source)|subset|fold|partition|shard"
    r"|(created|updated)(_at)?|timestamp)"
)
_UNIQUE_LABEL = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}|\d{4}-\d\d-\d\d[T ]\d\d:.*")


def key_of(row: Row, ignored: Collection[str]) -> str:
    return json.dumps(
        {name: value for name, value in _flat(row).items() if name not in ignored}, sort_keys=True, default=str
    )


def _flat(row: Row) -> dict[str, Any]:
    """By `column_name`, with the fields of verl's `extra_info` and its like as columns."""
    flat: dict[str, Any] = {}
    for name, value in row.items():
        if (name := column_name(str(name))) in _BUNDLES and isinstance(value, Mapping):
            flat |= {f"{name}.{column_name(str(key))}": item for key, item in value.items()}
        else:
            flat[name] = value
    return flat


def bookkeeping_columns(files: Sequence[Sequence[Row]], needed: Collection[str] = ()) -> set[str]:
    """By their `column_name`. `needed` are those that the environment is known to read."""
    files = [list(map(_flat, rows)) for rows in files if rows]
    rows = [row for rows in files for row in rows]
    columns = {name for row in rows for name in row}
    free = {name for name in columns if name not in needed and "seed" not in name}
    if prompt := find_column(columns, *PROMPTS):
        counts = [len({repr(row.get(prompt)) for row in rows}) for rows in files]
        if counts[0] >= MANY or (counts[0] > 1 and counts == list(map(len, files))):
            return free - {prompt}
    named = {name for name in free if _NAMES.fullmatch(name.rpartition(".")[2])}
    labels = {name for name in free if _is_label([[row.get(name) for row in rows] for rows in files])}
    enough = max(2, min(MANY, len(rows) // 2), len(rows) // 20)
    for ignored, distinct in (named | labels, enough), (named, 2):  # unless nothing else tells the rows apart
        if len({key_of(row, ignored) for row in rows}) >= distinct:
            return ignored
    return {"id"}


def _is_label(values: list[list[Any]]) -> bool:
    """A column that counts the rows, or says which file they are in."""
    if len(values) > 1 and all(len(set(map(repr, own))) == 1 for own in values):
        return True
    first = [str(value) for value in values[0]]
    numbers = [int(match[1]) for text in first if (match := re.fullmatch(r"\D*(\d{1,18})", text))]
    is_counter = len(numbers) == len(first) >= MANY and all(b == a + 1 for a, b in pairwise(numbers))
    return is_counter or all(map(_UNIQUE_LABEL.fullmatch, first))
