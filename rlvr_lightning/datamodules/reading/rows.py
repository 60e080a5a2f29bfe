"""Rows from JSON, JSON Lines and Parquet files, and the choice of reader."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from rlvr_lightning.datamodules.reading.table import table_rows
from rlvr_lightning.datamodules.reading.text import (
    MAX_DEPTH,
    MAX_ROW_CHARS,
    TOO_DEEP,
    TOO_LONG,
    Row,
    read_text,
    too_deep,
)
from rlvr_lightning.environments.cells import AnyCase
from rlvr_lightning.errors import UserError, brief, import_extra, require

_GAP = re.compile(r"[\s,\ufeff]*")  # files joined end to end keep their byte-order marks
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def read_rows(path: str | Path) -> Iterator[tuple[str, Row]]:
    """Yield ("FILE, line N", row) for each row. Keys match in any letter case. The cells of a CSV stay text."""
    suffix = Path(path).suffix.lower()
    if suffix in (".parquet", ".pq"):
        rows = _parquet_rows(path)
    else:
        text = read_text(path)
        is_json = suffix in (".json", ".jsonl", ".ndjson") or (suffix not in (".csv", ".tsv") and _opens_json(text))
        rows = _json_rows(path, text) if is_json else table_rows(path, text)
    first = next(rows, None)
    if first is None:
        raise UserError(f"{path} has no rows. Add some, or give another file.")
    for where, row in chain([first], rows):
        yield where, AnyCase(row)


def _opens_json(text: str) -> bool:
    return text.startswith(("{", "["), _skip(text, 0))


def _skip(text: str, place: int) -> int:
    gap = _GAP.match(text, place)
    return gap.end() if gap else place


def _distinct(pairs: list[tuple[str, Any]]) -> Row:
    row = dict(pairs)
    if len(row) < len(pairs):
        repeated = next(key for (key, _), kept in zip(pairs, [*row, None], strict=False) if key != kept)
        raise UserError(f"the key {repeated!r} appears twice. Keep one.")
    return row


def _json_rows(path: str | Path, text: str) -> Iterator[tuple[str, Row]]:
    """Objects one after another, bare or in a list. Taking them one at a time gives each its line."""
    decode = json.JSONDecoder(object_pairs_hook=_distinct).raw_decode
    end = 0
    start = 0
    line = 1
    listed = False
    while (place := _skip(text, end)) < len(text):
        line += text.count("\n", start, place)
        start = place
        where = f"{path}, line {line}"
        if text[start] == ("]" if listed else "["):
            listed = not listed
            end = start + 1
            continue
        try:
            require(text[start] == "{", 'expected a JSON object, such as {"name": "value"}.')
            row, end = decode(text, start)
            require(end - start <= MAX_ROW_CHARS, TOO_LONG)
            if text.count("{", start, end) + text.count("[", start, end) > MAX_DEPTH:
                require(not too_deep(row), TOO_DEEP)
            if _SURROGATE.search(text, start, end):
                json.dumps(row, ensure_ascii=False).encode()
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
            raise UserError(f"{where}: the row is not valid JSON ({cause}). Fix or remove it.") from error
        except RecursionError:
            raise UserError(f"{where}: {TOO_DEEP}") from None
        except UnicodeEncodeError as error:
            raise UserError(f"{where}: a \\u escape is half of a character. Remove it.") from error
        except ValueError as error:
            raise UserError(f"{where}: {brief(error)}") from error
        yield where, row
    require(not listed, f"{path}, line {line}: the list is never closed. Is the file cut short?")


def _size(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str | bytes) else 1


def without_padding(value: Any, is_of_tool: bool = False) -> Any:
    """Arrow gives all tools and calls of a column the same fields, and fills in those that one lacks with null."""
    if isinstance(value, list):
        return [without_padding(item, is_of_tool) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {key: item for key, item in value.items() if item is not None or not is_of_tool}
    return {key: without_padding(item, is_of_tool or key in ("tools", "tool_calls")) for key, item in kept.items()}


def _parquet_rows(path: str | Path) -> Iterator[tuple[str, Row]]:
    arrow = import_extra("pyarrow", "data")
    parquet = import_extra("pyarrow.parquet", "data")
    try:
        with Path(path).expanduser().open("rb") as handle:
            file = parquet.ParquetFile(handle)
            names = file.schema_arrow.names
            require(len(set(names)) == len(names), f"{path} has two columns of one name. Rename one.")
            require(all(column.path.count(".") <= 2 * MAX_DEPTH for column in file.schema), f"{path}: {TOO_DEEP}")
            rows = (row for batch in file.iter_batches(1024) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                where = f"{path}, row {number}"
                require(_size(row) <= MAX_ROW_CHARS, f"{where}: {TOO_LONG}")
                yield where, without_padding(row)
    except (OSError, UnicodeError, arrow.ArrowException) as error:
        raise UserError(f"Cannot read {path} as Parquet: {brief(error)}. Check the path, or write it again.") from error
