"""Names and values as they come from a spreadsheet."""

from collections.abc import Collection, Mapping
from typing import Any


def column_name(header: str) -> str:
    """` Ground Truth ` becomes `ground_truth`, which a reward function can take as an argument."""
    return "_".join(header.replace("-", " ").lower().split())


def find_column(columns: Collection[str], *names: str) -> str | None:
    """The column with the first of `names`: as written, or else apart from case and spaces."""
    for name in names:
        if name in columns:
            return name
    plain = {column_name(column): column for column in columns}
    return next((plain[name] for name in map(column_name, names) if name in plain), None)


def row_id(row: Mapping[str, Any]) -> str:
    """A row's `id` as text, or "" if it has none. Tasks and their predictions must read it alike."""
    return "" if row.get("id") is None else str(row["id"]).strip()


def free_id(row: Mapping[str, Any], stem: str, taken: Collection[str]) -> str:
    """A row's `id`, or else one from its place. Where the column is the user's it may repeat, and is then numbered."""
    name = row_id(row) or f"{stem}-{len(taken):05d}"
    while name in taken:
        name += f"-{len(taken):05d}"
    return name
