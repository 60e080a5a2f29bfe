"""Evaluation on the dev set, and the choice of the best step."""

import shutil
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from rlvr_lightning.callbacks.progress import Progress
from rlvr_lightning.callbacks.saving import Checkpoints
from rlvr_lightning.environments import Episode, Task
from rlvr_lightning.errors import require
from rlvr_lightning.files import copy_file, write_json
from rlvr_lightning.modules.model import ModelModule
from rlvr_lightning.rollout.evaluation import Evaluation, evaluate
from rlvr_lightning.rollout.metrics import HIGH, LOW, pass_at_k
from rlvr_lightning.runs.folder import EVALUATIONS, evaluation_folder, run_folder
from rlvr_lightning.seeds import derive

DEFAULT_INTERVAL = 50


class _Interrupted(Exception):
    """A signal came. The evaluation is dropped, and the resumed run does it again."""


class GreedyEval(Callback):
    """Scores greedy replies before training, every `trainer.val_check_interval` steps (50 if unset) and at the end.

    It picks the step for `best.ckpt`, and adds a `Checkpoints` callback to a trainer that has none.

    Args:
        max_new_tokens: The limit on a reply here. By default, that of training.
        samples: Also sample this many episodes of each task, for pass@k.
        temperature: Of those samples.
        keep: Evaluations whose predictions stay, besides the first and the best. Every metrics.json stays.
    """

    def __init__(
        self, max_new_tokens: int | None = None, samples: int = 0, temperature: float = 1.0, keep: int = 10
    ) -> None:
        require(keep >= 1, "--eval.keep must be at least 1.")
        require(max_new_tokens is None or max_new_tokens >= 1, "--eval.max_new_tokens must be at least 1.")
        require(samples >= 0 and temperature > 0, "--eval.samples must be 0 or more, and --eval.temperature above 0.")
        self.max_new_tokens = max_new_tokens
        self.samples = samples
        self.temperature = temperature
        self.keep = keep
        self.history: dict[int, dict[str, float]] = {}  # metrics by step
        self.best_step: int | None = None
        self.objective = "reward"
        self.latest: dict[str, float] = {}

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        callbacks: list[Callback] = vars(trainer)["callbacks"]
        if stage == "fit" and not any(isinstance(callback, Checkpoints) for callback in callbacks):
            callbacks.append(Checkpoints())
        self._saver = next((callback for callback in callbacks if isinstance(callback, Checkpoints)), None)

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        """Bring the files back to the checkpoint: a killed run may have scored a step that it never saved."""
        if not trainer.is_global_zero:
            return
        folder = run_folder(trainer)
        for step in _evaluated(folder):
            if step > max(self.history, default=-1):
                shutil.rmtree(evaluation_folder(folder, step))
        if self.best_step is not None:
            origin = Path(trainer.ckpt_path).parent if trainer.ckpt_path else folder
            for path in evaluation_folder(origin, self.best_step).glob("*.jsonl"):
                copy_file(path, folder / path.name)
            write_json(folder / "metrics.json", self.history[self.best_step])

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if self._saver:
            self._saver.listen()  # its own turn comes only after the first evaluation
        if not self.history or (self._is_due(trainer) and trainer.global_step not in self.history):
            self._during_fit(trainer, pl_module)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._is_due(trainer):
            self._during_fit(trainer, pl_module)

    def _is_due(self, trainer: Trainer) -> bool:
        interval = trainer.val_check_interval if isinstance(trainer.val_check_interval, int) else DEFAULT_INTERVAL
        return trainer.global_step % interval == 0 or trainer.global_step == trainer.max_steps

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.global_step not in self.history and not (self._saver and self._saver.signal):
            self._during_fit(trainer, pl_module)  # stopped early, by max_time for one

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.state.fn == "validate":
            self._alone(trainer, pl_module, pl_module.data.dev_tasks, "dev")

    def on_test_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._alone(trainer, pl_module, pl_module.data.test_tasks, "test")

    def _during_fit(self, trainer: Trainer, module: ModelModule) -> None:
        try:
            result = self._evaluate(trainer, module, module.data.dev_tasks, "dev")
            step = trainer.global_step
        except _Interrupted:
            return
        self.history[step] = result.metrics
        saved_best = self.best_step
        objective = module.data.environment.objective
        self.objective = objective if objective in result.metrics else "reward"
        if self.best_step is None or self._rank(step) > self._rank(self.best_step):
            self.best_step = step
        if trainer.is_global_zero:
            result.write(evaluation_folder(run_folder(trainer), step))
            if self.best_step == step:
                result.write(run_folder(trainer))
            self._prune(run_folder(trainer), saved_best)
        if self._saver:
            self._saver.request(best=self.best_step == step)

    def _prune(self, folder: Path, saved_best: int | None) -> None:
        # A best that was just beaten stays until the next time, since the checkpoint on disk still names it.
        for step in set(_evaluated(folder)[1 : -self.keep]) - {saved_best}:
            for path in evaluation_folder(folder, step).glob("*.jsonl"):
                path.unlink()

    def _rank(self, step: int) -> tuple[float, float, int]:
        metrics = self.history[step]
        return round(metrics.get(self.objective, 0.0), 10), round(metrics["reward"], 10), step

    def _alone(self, trainer: Trainer, module: ModelModule, tasks: list[Task], split: str) -> None:
        result = self._evaluate(trainer, module, tasks, split)
        # What trainer.validate and trainer.test return.
        module.log_dict({f"{split}/{name}": float(value) for name, value in result.metrics.items()}, logger=False)
        if trainer.is_global_zero:
            folder = run_folder(trainer)
            result.write(folder / split if self.history and (folder / EVALUATIONS).is_dir() else folder)

    def _evaluate(self, trainer: Trainer, module: ModelModule, tasks: list[Task], split: str) -> Evaluation:
        environment = module.data.environment
        bar = trainer.progress_bar_callback

        def play(episodes: list[Episode], temperature: float) -> list[Episode]:
            if trainer.state.fn == "fit" and self._saver and self._saver.interrupted(trainer):
                raise _Interrupted
            return module.play(environment, episodes, temperature, self.max_new_tokens)

        show = bar.on_evaluation if isinstance(bar, Progress) else lambda done, total: None
        chunk = module.sample_batch_size * trainer.world_size  # a position costs much the same for few rows or many
        with trainer.precision_plugin.forward_context():
            result = evaluate(environment, partial(play, temperature=0.0), tasks, show, chunk)
            if self.samples:
                episodes = [Episode(task, derive("pass", task["id"], i)) for task in tasks for i in range(self.samples)]
                episodes = play(episodes, temperature=self.temperature)
                result.metrics |= pass_at_k(
                    [episodes[i : i + self.samples] for i in range(0, len(episodes), self.samples)]
                )
        self.latest = result.metrics
        logged = {f"{split}/{name}": float(x) for name, x in self.latest.items() if not name.startswith((LOW, HIGH))}
        trainer.callback_metrics.update({name: torch.tensor(value) for name, value in logged.items()})
        for logger in trainer.loggers:
            logger.log_metrics(logged, step=trainer.global_step)
        if isinstance(bar, Progress) and trainer.state.fn == "fit":
            bar.on_evaluated(trainer.global_step, self.latest, environment.objective)
        return result

    def state_dict(self) -> dict[str, Any]:
        steps = {min(self.history), self.best_step, max(self.history)} if self.history else set()
        history = {step: metrics for step, metrics in self.history.items() if step in steps}  # all are in evaluations/
        return {"history": history, "best_step": self.best_step, "objective": self.objective}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.history = dict(state_dict["history"])
        self.best_step = state_dict["best_step"]
        self.objective = state_dict["objective"]


def _evaluated(folder: Path) -> list[int]:
    names = (path.name.removeprefix("step-") for path in (folder / EVALUATIONS).glob("step-*"))
    return sorted(int(name) for name in names if name.isdecimal())
