"""Scores as people read them."""

from collections.abc import Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from rlvr_lightning.errors import printable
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


def print_scores(columns: dict[str, dict[str, float]]) -> None:
    table = Table(box=None, caption="In brackets: 95% intervals.", caption_justify="left", pad_edge=False)
    for index, title in enumerate(["", *columns]):
        table.add_column(Text(printable(title)), justify="right" if index else "left", overflow="fold")
    for row in score_rows(list(columns.values())):
        if row[0].count("/") < 2 + row[0].startswith("exact/"):  # finer splits are for metrics.json
            table.add_row(*(Text(printable(text)) for text in row))
    console = Console()
    console.print(table) if console.is_terminal else Console(width=200).print(table)
