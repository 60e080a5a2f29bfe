"""best.ckpt, last.ckpt and model/, and a last checkpoint when the run is interrupted."""

import os
import shutil
import signal
import threading
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint

from rlvr_lightning.callbacks.export import export
from rlvr_lightning.callbacks.folder import BEST, LAST, MODEL, run_folder
from rlvr_lightning.checkpoints import read_checkpoint
from rlvr_lightning.errors import log, require
from rlvr_lightning.files import replacing
from rlvr_lightning.modules.strategy import from_all_ranks


def link(source: Path, target: Path) -> None:
    """Give a checkpoint a second name. Checkpoints are replaced and never rewritten, so the two cannot clash."""
    with replacing(target) as draft:
        try:
            os.link(source, draft)
        except OSError:  # not every file system has links
            shutil.copyfile(source, draft)


class Checkpoints(Checkpoint):
    """Saves `last.ckpt` at each evaluation and at the end, `best.ckpt` when GreedyEval says so, and then `model/`.

    Ctrl-C or SIGTERM ends the run after the current step, with a checkpoint. A second Ctrl-C ends it at once.

    Args:
        every_n_steps: Also save `last.ckpt` this often.
    """

    def __init__(self, every_n_steps: int | None = None) -> None:
        require(every_n_steps is None or every_n_steps >= 1, "--checkpoints.every_n_steps must be at least 1.")
        self.every_n_steps = every_n_steps
        self.signal = 0  # the one that interrupted the run, agreed on by all ranks
        self.saved_step: int | None = None
        self._heard = 0
        self._due = self._best = False

    def request(self, best: bool) -> None:
        """Save once the other callbacks have had their turn. Lightning calls `Checkpoint` callbacks last."""
        self._due, self._best = True, best

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.signal = self._heard = 0
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM:  # Lightning restores the earlier handlers when it is done
                signal.signal(number, self._hear)
        self._save(trainer)

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.ckpt_path and trainer.is_global_zero and not (run_folder(trainer) / BEST).exists():
            self._bring_best(Path(trainer.ckpt_path), run_folder(trainer))

    def _bring_best(self, resumed: Path, folder: Path) -> None:
        """A run that goes on in a new folder takes its best checkpoint along."""
        state = read_checkpoint(resumed)["callbacks"].get("GreedyEval", {})
        for path in resumed, resumed.with_name(BEST):
            if path.is_file() and read_checkpoint(path)["global_step"] == state.get("best_step"):
                return link(path, folder / BEST)
        log.warning(f"There is no {BEST} beside {resumed}. Unless the run beats it, model/ will hold the last weights.")
        return None

    def _hear(self, number: int, frame: Any) -> None:
        if self._heard == number == signal.SIGINT:
            raise KeyboardInterrupt
        self._heard = number
        os.write(2, b"\nStopping after this step. Press Ctrl-C again to stop at once.\n")  # print is not re-entrant

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.signal = max(from_all_ranks(self._heard))
        trainer.should_stop |= bool(self.signal)
        self._due |= bool(self.signal or self.every_n_steps and trainer.global_step % self.every_n_steps == 0)
        self._save(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._due |= self.saved_step != trainer.global_step
        self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        if not self._due:
            return
        folder = run_folder(trainer)
        for logger in trainer.loggers:  # a curve must reach as far as the checkpoint that it goes on from
            logger.save()
            if trainer.is_global_zero and hasattr(getattr(logger, "experiment", None), "flush"):
                logger.experiment.flush()  # type: ignore[attr-defined]
        # Best comes first: a run killed in between resumes from the older last.ckpt, and arrives here again.
        trainer.save_checkpoint(folder / (BEST if self._best else LAST), weights_only=False)
        if self._best and trainer.is_global_zero:
            link(folder / BEST, folder / LAST)
        self._due = self._best = False
        self.saved_step = trainer.global_step

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.is_global_zero and not self.signal:
            folder = run_folder(trainer)
            if not (folder / LAST).exists():  # resumed with no steps left to take
                link(Path(str(trainer.ckpt_path)), folder / LAST)
            export(read_checkpoint(folder / (BEST if (folder / BEST).exists() else LAST)), folder / MODEL)
