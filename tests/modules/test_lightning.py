"""Lightning's own features, used as its docs say."""

import csv
import json
import math
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.profilers import SimpleProfiler
from processes import two_ranks
from small_runs import lines
from tiny import Letters

from rlvr_lightning import UserError
from rlvr_lightning.callbacks import Checkpoints, GreedyEval, RunLog
from rlvr_lightning.datamodules import EnvironmentDataModule
from rlvr_lightning.environments import Score
from rlvr_lightning.modules import GRPO, FullySharded
from rlvr_lightning.runs.checkpoints import read_checkpoint

SMALL = {"max_new_tokens": 4, "group_size": 3}


def trainer_in(folder, *callbacks, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    return Trainer(default_root_dir=folder, callbacks=list(callbacks), **quiet | options)


def letters(environment=None, **options):
    return EnvironmentDataModule(environment or Letters(), tasks_per_step=2, dev_size=5, **options)


def curve(folder, name):
    (path,) = Path(folder).rglob("metrics.csv")
    return {int(row["step"]): float(row[name]) for row in csv.DictReader(path.read_text().splitlines()) if row[name]}


@pytest.mark.parametrize("callbacks", [[], [GreedyEval()]])
def test_validate_and_test_return_their_metrics(model_folder, tmp_path, callbacks):
    (tmp_path / "test.jsonl").write_text('{"number": 1}\n{"number": 2}\n')
    module = GRPO(model_folder(), **SMALL)
    data = letters(test_file=str(tmp_path / "test.jsonl"))
    trainer = trainer_in(tmp_path, *callbacks)
    (dev,) = trainer.validate(module, datamodule=data, verbose=False)
    assert dev["dev/count"] == 5 and dev["dev/reward"] == module.evaluate_on(data.dev_tasks).metrics["reward"] > 0
    assert trainer.callback_metrics["dev/accuracy"] == dev["dev/accuracy"]
    assert trainer.callback_metrics["dev/ci95_high/accuracy"] > dev["dev/accuracy"]
    assert trainer.test(module, datamodule=data, verbose=False)[0]["test/count"] == 2


class Peaking(Letters):
    """Its dev accuracy is best at step 4."""

    module = None

    def score(self, task, replies):
        return Score(super().score(task, replies).reward, {"accuracy": 1 - abs(self.module.global_step - 4) / 10})


def stock_callbacks(model, folder, strategy="auto"):
    environment = Peaking()
    schedule = {"learning_rate": 1e-3, "warmup_steps": 2, "schedule": "cosine", "decay_steps": 4}
    module = environment.module = GRPO(model, **SMALL, **schedule)
    best = ModelCheckpoint(Path(folder, "stock"), monitor="dev/accuracy", mode="max")
    stop = EarlyStopping("dev/accuracy", mode="max", patience=2)
    options = {
        "devices": 1 if strategy == "auto" else 2,
        "strategy": FullySharded() if strategy == "fsdp" else strategy,
    }
    callbacks = GreedyEval(), best, stop, LearningRateMonitor()
    trainer = trainer_in(folder, *callbacks, max_steps=20, val_check_interval=2, logger=CSVLogger(folder), **options)
    trainer.fit(module, datamodule=letters(environment))
    assert trainer.global_step == 8 and best.best_model_score == 1
    assert trainer.callback_metrics["dev/count"] == 5
    assert isinstance(trainer.lr_scheduler_configs[0].scheduler, torch.optim.lr_scheduler.LRScheduler)


@pytest.mark.parametrize(
    "strategy", ["auto", *(pytest.param(name, marks=pytest.mark.slow) for name in ("ddp", "fsdp"))]
)
def test_stock_callbacks(model_folder, tmp_path, strategy):
    if strategy == "auto":
        stock_callbacks(model_folder(), tmp_path)
    else:
        codes, outputs = two_ranks(stock_callbacks, model_folder(), tmp_path, strategy)
        assert codes == [0, 0], outputs
    (kept,) = (tmp_path / "stock").iterdir()
    steps = [read_checkpoint(path)["global_step"] for path in (kept, *sorted(tmp_path.glob("run-1/*.ckpt")))]
    assert steps == [4, 4, 8]
    assert curve(tmp_path, "dev/accuracy") == pytest.approx({0: 0.6, 2: 0.8, 4: 1, 6: 0.8, 8: 0.6})
    shares = [0.5, 1, *(0.1 + 0.45 * (1 + math.cos(math.pi * done / 4)) for done in range(4)), 0.1, 0.1]
    for name in "lr-AdamW", "train/learning_rate":
        assert list(curve(tmp_path, name).values()) == pytest.approx([share * 1e-3 for share in shares])


def test_the_profiler_sees_sampling_and_the_update(model_folder, tmp_path):
    profiler = SimpleProfiler()
    trainer_in(tmp_path, max_steps=2, profiler=profiler).fit(GRPO(model_folder(), **SMALL), datamodule=letters())
    assert [len(profiler.recorded_durations[f"[GRPO].{phase}"]) for phase in ("sample", "update")] == [2, 2]


class Talkative(GRPO):
    def advantages(self, rewards):
        self.log("mine/group_size", float(len(rewards)))
        return super().advantages(rewards)

    def training_step(self, tasks, batch_idx):
        outputs = super().training_step(tasks, batch_idx)
        if self.global_step == 2:
            self.log("mine/once", 7.0)
        return outputs

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log_dict({"mine/late": 10.0 * self.global_step})

    def validation_step(self, tasks, batch_idx):
        self.log("mine/tasks", float(len(tasks)))
        return super().validation_step(tasks, batch_idx)


class Early(Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.log("mine/early", trainer.global_step + 1.0)


def test_what_a_subclass_logs_reaches_every_logger_and_the_run_log(model_folder, tmp_path):
    loggers = [CSVLogger(tmp_path / name) for name in "ab"]
    scores = GreedyEval()
    trainer = trainer_in(tmp_path, Early(), scores, RunLog(), max_steps=3, val_check_interval=2, logger=loggers)
    trainer.fit(Talkative(model_folder(), **SMALL), datamodule=letters())
    rows = lines(tmp_path / "run-1/metrics.jsonl")
    expected = {"group_size": {1: 3, 2: 3, 3: 3}, "once": {2: 7}, "late": {1: 10, 2: 20, 3: 30}}
    for name, points in (expected | {"early": {1: 1, 2: 2, 3: 3}}).items():
        key = f"mine/{name}"
        assert curve(tmp_path / "a", key) == curve(tmp_path / "b", key) == points
        assert {row["step"]: row[key] for row in rows if key in row} == points
    assert curve(tmp_path / "a", "mine/tasks") == {0: 5, 2: 5, 3: 5} and rows[1]["mine/tasks"] == 5
    assert list(scores.history) == [0, 2, 3]


def test_a_validation_step_that_keeps_its_evaluation_to_itself_is_named(model_folder, tmp_path):
    module = type("Mute", (GRPO,), {"validation_step": lambda self, tasks, batch_idx: None})(model_folder(), **SMALL)
    with pytest.raises(UserError, match="Mute's validation_step"):
        trainer_in(tmp_path, GreedyEval()).validate(module, datamodule=letters())


def test_a_checkpoint_between_evaluations_finds_its_step_in_the_logs_once(model_folder, tmp_path):
    seen = []

    class Saving(Callback):
        def on_save_checkpoint(self, trainer, module, checkpoint):
            seen.append(max(curve(tmp_path, "train/loss")))

    callbacks = Saving(), Checkpoints(every_n_steps=1)
    trainer = trainer_in(tmp_path, *callbacks, max_steps=3, logger=CSVLogger(tmp_path))
    trainer.fit(GRPO(model_folder(), **SMALL), datamodule=letters())
    assert seen == [1, 2, 3] and len(next(tmp_path.rglob("metrics.csv")).read_text().splitlines()) == 4


def test_a_subclass_may_bring_its_own_scheduler(model_folder, tmp_path):
    class Halving(GRPO):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=1e-3)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    trainer_in(tmp_path, RunLog(), max_steps=3).fit(Halving(model_folder(), **SMALL), datamodule=letters())
    rows = map(json.loads, (tmp_path / "run-1/metrics.jsonl").read_text().splitlines())
    assert [row["train/learning_rate"] for row in rows] == [1e-3, 5e-4, 2.5e-4]
