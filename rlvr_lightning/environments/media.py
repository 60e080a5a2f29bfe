"""Finding images, sound and video, which cannot be trained on and must not be dropped in silence."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from rlvr_lightning.environments.cells import column_name
from rlvr_lightning.errors import Unsupported

MAX_DEPTH = 6
_COLUMN = re.compile(
    r"(\w+_)?(image|img|picture|photo|screenshot|video|audio)(e?s)?(_?(\d+|paths?|urls?|files?|bytes|b64))?"
)
_PART = re.compile(r"(input_)?(image|video|audio)(_url)?")
_FILE = re.compile(r"(?i)\.(png|jpe?g|gif|webp|bmp|tiff?|mp4|webm|mov|avi|wav|mp3|flac|ogg)(\?|$)|^https?://")
_ENCODED = re.compile(r"data:(image|video|audio)/[\w.+-]+;base64,[\w+/]|iVBORw0KGgo|/9j/[\w+/]{40}|R0lGOD[dl]h")
_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF")


def refuse_media(value: Any, what: str) -> None:
    if _holds_media(value):
        raise Unsupported(f"{what} holds an image, sound or video, and only text can be trained on. Give text instead.")


def refuse_media_columns(row: Mapping[str, Any], used: Collection[str] = ()) -> None:
    """`used` are the columns that the user's code asks for by name, and so are not meant for the model."""
    for name, value in row.items():
        plain = column_name(str(name))
        if _COLUMN.fullmatch(plain) and plain not in map(column_name, used) and _holds_media(value, is_named=True):
            raise Unsupported(
                f"the column {name!r} holds an image, sound or video, which the model would never see: only text can "
                "be trained on. Remove the column, or rename it if it is only for the rewards."
            )


def _holds_media(value: Any, is_named: bool = False, depth: int = 0) -> bool:
    """`is_named`: a column's name says so, and a file's name is then enough. That of a container image is not."""
    if isinstance(value, str):
        return bool(_ENCODED.match(value) or (is_named and _FILE.search(value.strip("[]'\" "))))
    if isinstance(value, bytes):
        return value.startswith(_SIGNATURES) or (is_named and bool(value))
    if isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        is_part = isinstance(value, Mapping) and _is_part(value.get("type"), value)
        return is_part or (depth < MAX_DEPTH and any(_holds_media(item, is_named, depth + 1) for item in items))
    kind = type(value)
    is_object = kind.__module__.startswith("PIL.") or kind.__name__ in ("Image", "ImageContent", "AudioContent")
    return is_object or (is_named and getattr(value, "ndim", 0) > 1)


def _is_part(kind: object, part: Mapping[str, Any]) -> bool:
    """A content part, and not a listing's entry that only says what kind of file it is."""
    has_content = any(part.get(key) is not None for key in (str(kind), "image", "image_url", "data", "source", "url"))
    return isinstance(kind, str) and bool(_PART.fullmatch(kind)) and has_content
