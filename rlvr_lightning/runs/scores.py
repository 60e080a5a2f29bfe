"""Scores as people read them."""

from collections.abc import Sequence

from rlvr_lightning.rollout.metrics import HIGH, LOW

LEADING = ("accuracy", "exact", "random", "optimal", "pass@", "reward", "format_rate")


def cell(metrics: dict[str, float], name: str) -> str:
    if name not in metrics:
        return "-"
    value = metrics[name]
    if LOW + name in metrics:
        return f"{value:.1%} ({100 * metrics[LOW + name]:.1f}-{100 * metrics[HIGH + name]:.1f})"
    return f"{value:.0f}" if value == int(value) and abs(value) > 1 else f"{value:.3f}"


def score_rows(columns: Sequence[dict[str, float]]) -> list[list[str]]:
    """[name, a cell for each column], the task's own score first."""
    names = {name for metrics in columns for name in metrics if not name.startswith((LOW, HIGH))}

    def place(name: str) -> tuple[int, str]:
        return next((i for i, start in enumerate(LEADING) if name.startswith(start)), len(LEADING)), name

    return [[name, *(cell(metrics, name) for metrics in columns)] for name in sorted(names, key=place)]
