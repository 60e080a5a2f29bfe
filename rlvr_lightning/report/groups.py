"""A run's logged groups, thinned evenly to fit in the page."""

import json
import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from rlvr_lightning.environments.messages import Message, labelled, shown
from rlvr_lightning.report.runs import EPISODE, opening, read_lines, solved

MAX_MESSAGE = 10_000  # characters


def embed(value: Any) -> str:
    """JSON that is safe inside a script element: without `<`, no text can close it or open a comment."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def thinned(folder: Path, budget: int) -> tuple[list[dict[str, Any]], int]:
    """As many evenly spaced groups as fit in `budget` bytes, and how many there are in all."""
    sizes = [len(embed(group)) + 1 for group in _groups(folder)]  # the file is read twice, and never held whole
    kept: set[int] = set()
    for count in range(min(len(sizes), budget * len(sizes) // max(1, sum(sizes))), 0, -1):
        places = {round(index * (len(sizes) - 1) / max(1, count - 1)) for index in range(count)}
        if sum(sizes[place] for place in places) <= budget:
            kept = places
            break
    return [group for place, group in enumerate(_groups(folder)) if place in kept], len(sizes)


def _groups(folder: Path) -> Iterator[dict[str, Any]]:
    fields = EPISODE | {"step": int, "group": int, "advantage": float | int}
    for _, members in groupby(read_lines(folder / "episodes.jsonl", fields), lambda row: (row["step"], row["group"])):
        rows = list(members)
        prompt = opening(rows[0])
        episodes = [
            {
                "reward": _rounded(row["reward"]),
                "advantage": _rounded(row["advantage"]),
                "solved": solved(row),
                "cut_off": bool(row.get("cut_off")),
                "tokens": row.get("num_tokens"),
                "messages": _messages(row["messages"][len(prompt) :], row.get("turn_rewards", ())),
            }
            for row in rows
        ]
        equal = len({row["reward"] for row in rows}) == 1
        head = {"step": rows[0]["step"], "id": rows[0]["id"], "equal": equal}
        yield head | {"prompt": _messages(prompt), "episodes": episodes}


def _rounded(value: float) -> float | None:
    return float(f"{value:.4g}") if math.isfinite(value) else None


def _messages(messages: list[Message], turn_rewards: Sequence[float] = ()) -> list[tuple[str, str]]:
    texts = [(label, shown(message)) for label, message in labelled(messages, turn_rewards)]
    return [(role, text[:MAX_MESSAGE] + " [… shortened here]" * (len(text) > MAX_MESSAGE)) for role, text in texts]
