"""Whether one evaluation really differs from another, on the tasks that they share."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from rlvr_lightning.errors import import_extra
from rlvr_lightning.report.runs import EPISODE, Run, Scores, opening, read_lines, solved


def mcnemar(gained: int, lost: int) -> float:
    """The exact two-sided p-value: the chance that a fair coin splits the changed tasks at least this unevenly."""
    changed = gained + lost
    return float(import_extra("scipy.stats", "report").binomtest(gained, changed).pvalue) if changed else 1.0


@dataclass(frozen=True)
class Comparison:
    title: str
    sizes: tuple[int, int]
    paired: int
    both: int  # solved by both
    lost: int  # by the first alone
    gained: int  # by the second alone

    @property
    def p(self) -> float:
        return mcnemar(self.gained, self.lost)

    @property
    def direction(self) -> str:
        return "unclear" if self.p >= 0.05 else "better" if self.gained > self.lost else "worse"

    @property
    def change(self) -> str:
        if not self.paired:
            return "No paired test"
        return f"{(self.both + self.lost) / self.paired:.1%} → {(self.both + self.gained) / self.paired:.1%} solved"

    @property
    def verdict(self) -> str:
        if not all(self.sizes):
            return "One side has no predictions.jsonl."
        if not self.paired:
            return "The tasks differ: none has the same id and prompt on both sides."
        p = "p < 0.0001" if self.p < 1e-4 else f"p = {self.p:.2g}"
        meaning = "could be chance" if self.direction == "unclear" else f"{self.direction}, beyond chance"
        text = f"{self.gained} gained and {self.lost} lost of {self.paired} tasks; {p}: {meaning}."
        if self.paired < max(self.sizes):
            text += f" The tasks differ: of {self.sizes[0]} and {self.sizes[1]}, only these match in id and prompt."
        return text


def compare(title: str, first: Scores, second: Scores) -> Comparison:
    a = _outcomes(first)
    b = _outcomes(second)
    pairs = Counter((a[task], b[task]) for task in a.keys() & b.keys())
    return Comparison(title, (len(a), len(b)), pairs.total(), pairs[True, True], pairs[True, False], pairs[False, True])


def comparisons(runs: Sequence[Run]) -> list[Comparison]:
    """Each run against the first, at their best steps. Then each run's later stages against its own start."""
    scored = [(_at_step(run.name, run.best), run.best) for run in runs if run.best]
    found = [compare(f"{scored[0][0]} → {name}", scored[0][1], best) for name, best in scored[1:]]
    for run in runs:
        stages = list(run.stages.items())
        found += [compare(f"{run.name}: before → {title}", stages[0][1], scores) for title, scores in stages[1:]]
    return found


def _at_step(name: str, scores: Scores) -> str:
    return name if scores.step is None else f"{name} (step {scores.step})"


def _outcomes(scores: Scores) -> dict[tuple[str, str], bool]:
    # Generated sets all number their tasks alike, so an id alone does not name a task.
    rows = read_lines(scores.folder / "predictions.jsonl", EPISODE)
    return {(row["id"], json.dumps(opening(row), sort_keys=True)): solved(row) for row in rows}
