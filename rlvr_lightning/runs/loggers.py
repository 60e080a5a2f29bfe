"""Loggers by a short name, whose files are in the run's folder and whose curves go on after a resume."""

import csv
import os
import uuid
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger, WandbLogger
from lightning.pytorch.utilities import rank_zero_only

from rlvr_lightning.errors import UserError, brief, import_extra, log
from rlvr_lightning.files import replacing, write_text
from rlvr_lightning.runs.folder import is_rank_zero

Name = Literal["tensorboard", "csv", "wandb"]


def make_loggers(names: Sequence[Name], folder: Path, step: int | None, config: dict[str, Any]) -> list[Logger]:
    """`step` is that of the checkpoint. What a killed run logged after it will come again, and is dropped."""
    loggers: list[Logger] = []
    if "tensorboard" in names:
        purge = 0 if step is None else step + 1  # TensorBoard takes the first such mark for the run's start
        loggers.append(TensorBoardLogger(folder, "", "", default_hp_metric=False, purge_step=purge))
    if "csv" in names:
        loggers.append(CSVFile(folder / "metrics.csv", step))
    if "wandb" in names:
        loggers.append(_wandb(folder, config))
    return loggers


def make_room(logger: Logger) -> Logger:
    """Move a logger with a fixed `version` aside from another run's files, which it would delete or mix with."""
    if isinstance(logger, CSVLogger | TensorBoardLogger) and is_rank_zero():
        taken = logger.log_dir
        version = logger.version
        numbers = count(2)
        while any(any(Path(logger.log_dir).glob(name)) for name in ("metrics.csv", "events.out.tfevents.*")):
            logger._version = f"{version}-{next(numbers)}".lstrip("-")
        if logger.log_dir != taken:
            log.warning(f"{taken} holds earlier logs, so this run's go to {logger.log_dir}.")
    return logger


def close(loggers: Sequence[Logger]) -> None:
    """Lightning leaves a W&B run open, and the next trainer in this process would log into it."""
    for logger in loggers:
        if isinstance(logger, WandbLogger) and logger._experiment is not None:
            logger.experiment.finish()


def _wandb(folder: Path, config: dict[str, Any]) -> WandbLogger:
    wandb = import_extra("wandb", "wandb")
    if not is_rank_zero():
        return WandbLogger()
    if not (id_file := folder / "wandb" / "id").exists():
        write_text(id_file, uuid.uuid4().hex[:12])
    # The command line and the terminal's text could hold a key. The config has been cleared of them.
    settings = wandb.Settings(x_disable_meta=True, console="off", quiet=True)
    project = os.environ.get("WANDB_PROJECT", "rlvr-lightning")
    logger = WandbLogger(folder.name, folder, id=id_file.read_text(), project=project, config=config, settings=settings)
    try:
        _ = logger.experiment
    except wandb.Error as error:
        raise UserError(f"Cannot start W&B: {brief(error)} Run `wandb login`, or set WANDB_MODE=offline.") from error
    return logger


class CSVFile(Logger):
    """A row for each step's training metrics and each evaluation. Lightning's CSVLogger deletes an earlier file."""

    def __init__(self, path: Path, resumed_step: int | None) -> None:
        self.path = path
        self.resumed_step = resumed_step
        self._columns: list[str] = []

    @property
    def name(self) -> str:
        return "csv"

    @property
    def version(self) -> str:
        return ""

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """They are in config.yaml."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        row = {"step": step or 0, **{name: float(value) for name, value in metrics.items()}}
        if row.keys() - self._columns:
            self._rewrite(list(row))
        with self.path.open("a", newline="", encoding="utf-8") as file:
            csv.DictWriter(file, self._columns).writerow(row)

    def _rewrite(self, names: list[str]) -> None:
        """Widen the header. The first time, also drop a killed run's later rows and a torn line."""
        limit = None if self._columns else self.resumed_step
        self.path.touch()
        with (
            replacing(self.path) as draft,
            self.path.open(newline="", encoding="utf-8") as old,
            draft.open("w", newline="", encoding="utf-8") as new,
        ):
            reader = csv.DictReader(line for line in old if line.endswith("\n"))
            self._columns = list(dict.fromkeys([*(reader.fieldnames or []), *names]))
            writer = csv.DictWriter(new, self._columns)
            writer.writeheader()
            writer.writerows(row for row in reader if limit is None or int(row["step"]) <= limit)
