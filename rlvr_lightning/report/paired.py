"""Whether one evaluation really differs from another, on the tasks that they share."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from rlvr_lightning.errors import import_extra
from rlvr_lightning.report.runs import EPISODE, Run, Scores, read_lines, solved, task_of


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
    has_one_checker: bool = True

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
        if not self.has_one_checker:
            return "They were scored by different rewards. To compare them, validate both with the same."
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
    """Each run against the first, or a pipeline's stage against the one before, at their best steps.

    Then each run's later evaluations against its own start.
    """
    scored = [(run, run.best) for run in runs if run.best]
    found = []
    for previous, (run, best) in pairwise(scored):
        base, scores = previous if run.pipeline and run.pipeline == previous[0].pipeline else scored[0]
        title = f"{base.title_of(scores)} → {run.title_of(best)}"
        is_alike = len({base.checker, run.checker} - {None}) < 2
        found.append(compare(title, scores, best) if is_alike else Comparison(title, (0, 0), 0, 0, 0, 0, False))
    for run in runs:
        stages = list(run.stages.items())
        found += [compare(f"{run.name}: before → {title}", stages[0][1], scores) for title, scores in stages[1:]]
    return found


def _outcomes(scores: Scores) -> dict[tuple[str, str], bool]:
    return {task_of(row): solved(row) for row in read_lines(scores.folder / "predictions.jsonl", EPISODE)}
