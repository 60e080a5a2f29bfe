"""Tagged blocks in a reply, such as `<answer>…</answer>`."""

import re
from functools import cache


@cache
def _markers(tag: str) -> tuple[re.Pattern[str], re.Pattern[str]]:
    name = re.escape(tag)
    flags = re.IGNORECASE | re.ASCII
    return re.compile(f"<{name}>", flags), re.compile(f"</{name}>", flags)


def last_block(text: str, tag: str) -> str | None:
    """The trimmed contents of the last block, or None if there is no block.

    Read from left to right, a block runs from `<tag>` to the next `</tag>`, in any letter case and across lines.
    """
    # One pattern for the whole block would take quadratic time on a text full of unclosed tags.
    opening, closing = _markers(tag)
    found = None
    place = 0
    while (start := opening.search(text, place)) and (end := closing.search(text, start.end())):
        found = text[start.end() : end.start()]
        place = end.end()
    return None if found is None else found.strip()
