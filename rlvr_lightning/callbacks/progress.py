"""A progress bar on a terminal, and plain lines anywhere else."""

import time
from datetime import timedelta
from statistics import fmean
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ProgressBar
from rich import progress
from rich.console import Console

from rlvr_lightning.environments import Episode
from rlvr_lightning.rollout.metrics import solved
from rlvr_lightning.runs.scores import cell

LINE_SECONDS = 5  # the least time between two plain lines


class Progress(ProgressBar):
    """Shows reward, accuracy and the time left, in training and in evaluation."""

    def __init__(self) -> None:
        super().__init__()
        self.enabled = True
        self._bar: progress.Progress | None = None
        self._rows: dict[str, progress.TaskID] = {}
        self._marks: dict[str, list[tuple[float, int]]] = {}  # recent (time, done) of each activity
        self._last_line = 0.0

    def disable(self) -> None:
        self.enabled = False

    def enable(self) -> None:
        self.enabled = True

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if "step" not in self._marks:
            self._show("step", trainer.global_step, trainer.max_steps, {})

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        metrics = outputs["metrics"]
        names = [name for name in ("reward", "accuracy", "win") if f"train/{name}" in metrics] or ["loss"]
        self._show("step", trainer.global_step, trainer.max_steps, {name: metrics[f"train/{name}"] for name in names})

    def on_evaluation(self, done: list[Episode], total: int) -> None:
        values = {"reward": fmean(e.score.reward for e in done), "accuracy": fmean(map(solved, done))} if done else {}
        self._show("evaluation", len(done), total, values)
        if len(done) == total:
            self._marks.pop("evaluation", None)
            if self._bar and "evaluation" in self._rows:
                self._bar.remove_task(self._rows.pop("evaluation"))

    def on_evaluated(self, step: int, metrics: dict[str, float], objective: str) -> None:
        if self.enabled:
            shown = "  ".join(
                f"{name} {cell(metrics, name)}" for name in dict.fromkeys(["reward", objective]) if name in metrics
            )
            print(f"dev at step {step}:  {shown}", flush=True)

    def _show(self, name: str, done: int, total: int, values: dict[str, float]) -> None:
        if not self.enabled:
            return
        now = time.monotonic()
        marks = self._marks[name] = [*self._marks.get(name, [])[-20:], (now, done)]
        text = "  ".join(f"{key} {value:.3f}" for key, value in values.items())
        if marks[0][1] < done < total:
            text += f"  {timedelta(seconds=round((now - marks[0][0]) / (done - marks[0][1]) * (total - done)))} left"
        count = f"{name} {done}/{total}" if total > 0 else f"{name} {done}"
        if self._bar is None and (console := Console()).is_terminal:
            columns = (
                progress.TextColumn("{task.description}"),
                progress.BarColumn(20),
                progress.TextColumn("{task.fields[text]}"),
            )
            self._bar = progress.Progress(*columns, console=console, refresh_per_second=2)
            self._bar.start()
        if self._bar:
            if name not in self._rows:
                self._rows[name] = self._bar.add_task(name, total=total if total > 0 else None, text="")
            self._bar.update(self._rows[name], description=count, completed=done, text=text)
        elif values and (now - self._last_line >= LINE_SECONDS if done != total else name == "step"):
            self._last_line = now
            print(f"{count}  {text}", flush=True)

    def teardown(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if self._bar:
            self._bar.stop()
        self._bar = None
        self._rows = {}
        self._marks = {}

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "")
