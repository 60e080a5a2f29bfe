"""Countdown with a teacher that writes down a search, dead ends included (Stream of Search, arXiv:2404.03683)."""

import math
import random
from dataclasses import dataclass, field
from typing import Any

from rlvr_lightning.environments.base import Task
from rlvr_lightning.environments.countdown.environment import Countdown
from rlvr_lightning.errors import require

UNDONE = {"-": "+", "+": "-", "/": "*"}
WIDTH = 2  # moves that it tries from any value but the target


@dataclass
class Search:
    """Works back from the target, depth first. `80/8=10: 7+3=10` takes the 8 out, and makes 10 of the rest."""

    rng: random.Random
    noise: float
    max_lines: int
    lines: list[str] = field(default_factory=list)

    def reach(self, value: int, numbers: list[int], width: int | None = None) -> str | None:
        """An expression for `value`, if it finds one in time. `numbers` are three or more, largest first."""
        for sign, number, needed in self._moves(value, numbers)[:width]:
            if len(self.lines) == self.max_lines:
                return None
            rest = list(numbers)
            rest.remove(number)
            step = f"{value}{sign}{number}={needed}:"
            if len(rest) == 2:
                pair, made = nearest(needed, *rest)
                self.lines.append(f"{step} {pair}={made}")
                found = pair if made == needed else None
            else:
                self.lines.append(" ".join([step, *map(str, rest)]))
                found = self.reach(needed, rest, WIDTH)
            if found:
                return f"({found}){UNDONE[sign]}{number}"
        return None

    def _moves(self, value: int, numbers: list[int]) -> list[tuple[str, int, int]]:
        """Those that leave a small value come first, but for the noise."""
        moves = []
        for number in dict.fromkeys(numbers):
            moves += [("+", number, value + number), ("-", number, value - number)]
            if number and value % number == 0:
                moves.append(("/", number, value // number))
        positive = [move for move in moves if move[2] > 0]
        return sorted(positive, key=lambda move: math.log(move[2]) + self.rng.gauss(0, self.noise))


def nearest(value: int, larger: int, smaller: int) -> tuple[str, int]:
    """The operation on two numbers that comes closest to `value`, and its result."""
    results = {"+": larger + smaller, "-": larger - smaller, "*": larger * smaller}
    if smaller and larger % smaller == 0:
        results["/"] = larger // smaller
    sign = min(results, key=lambda sign: abs(results[sign] - value))
    return f"{larger}{sign}{smaller}", results[sign]


class SearchCountdown(Countdown):
    """Countdown whose solver is an imperfect searcher, so that RL has something to add to what SFT learns from it.

    The rules and the reward are Countdown's: the search itself earns nothing.

    Args:
        teacher_lines: The most steps that the solver writes before it gives up.
        teacher_noise: How much its order of moves is left to chance. At 0, the smallest value always comes first.
    """

    def __init__(self, teacher_lines: int = 8, teacher_noise: float = 0.7, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require(teacher_lines >= 1, "teacher_lines must be at least 1.")
        require(0 <= teacher_noise < math.inf, "teacher_noise must be a number, 0 or more.")
        self.teacher_lines = teacher_lines
        self.teacher_noise = teacher_noise

    def solve(self, task: Task, replies: list[str], rng: random.Random) -> str:
        numbers = sorted(task["numbers"], reverse=True)
        if len(numbers) == 2:
            return self._reply("", nearest(task["target"], *numbers)[0])
        search = Search(rng, self.teacher_noise, self.teacher_lines)
        found = search.reach(task["target"], numbers, width=None)
        return self._reply("\n".join(search.lines), found or "")
