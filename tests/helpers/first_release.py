"""A program written against the first release. The compatibility test runs it on that release, and on this one."""

import json
import sys
from pathlib import Path

import torch
from lightning.pytorch import Trainer
from public_api import public_api
from rlvr_lightning.checkpoints import read_checkpoint
from rlvr_lightning.environments.worked import WorkedCountdown
from tiny import Letters

import rlvr_lightning
from rlvr_lightning.callbacks import RunLog
from rlvr_lightning.cli import main
from rlvr_lightning.datamodules import EnvironmentDataModule
from rlvr_lightning.engine.scoring import Span
from rlvr_lightning.environments.countdown import Countdown
from rlvr_lightning.environments.tictactoe import TicTacToe
from rlvr_lightning.modules import CISPO, DAPO, GRPO
from rlvr_lightning.modules.policy_gradient import Group, equal_rewards

OLD_PATHS = [Countdown, TicTacToe, WorkedCountdown, Group, equal_rewards, read_checkpoint]
KINDS = {"full": {}, "lora": {"lora_rank": 2, "beta": 0.1}}


class Counting(GRPO):
    def __init__(self, model_name_or_path, factor=2.0, **kwargs):
        super().__init__(model_name_or_path, **kwargs)
        self.factor = factor

    def advantages(self, rewards):
        self.metrics["groups_seen"] += 1
        return self.factor * super().advantages(rewards)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


class OwnStep(GRPO):
    def training_step(self, tasks):
        best = [max(group, key=lambda episode: episode.score.reward) for group in self.sample_groups(tasks)]
        traces = [[Span(turn.context, turn.ids) for turn in episode.turns] for episode in best]
        self.update(self.cut(traces), lambda batch: -self.policy([traces[index] for index in batch])[0].sum())
        return self.finish()


class Both(CISPO, DAPO):
    pass


def subclasses(model):
    """The rows of metrics.jsonl of each."""
    found = {}
    common = {"max_new_tokens": 4, "group_size": 3, "learning_rate": 0.01, "warmup_steps": 2}
    both = Both(model, 2.0, max_draws=2, mask_cut_off=False, **common)  # that release's default was a fault
    for module in Counting(model, **common), OwnStep(model, **common), both:
        name = type(module).__name__
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
        trainer = Trainer(max_steps=2, default_root_dir=name, callbacks=[RunLog()], **quiet)
        trainer.fit(module, datamodule=EnvironmentDataModule(Letters(), tasks_per_step=2, dev_size=2))
        found[name] = [json.loads(line) for line in Path(name, "run-1/metrics.jsonl").read_text().splitlines()]
    return found


def config(model, kind):
    arguments = {"model_name_or_path": model, "max_new_tokens": 6, "group_size": 4, "learning_rate": 0.01}
    arguments |= {"warmup_steps": 1, "schedule": "cosine", "decay_steps": 4, **KINDS[kind]}
    return {
        "model": {"class_path": "GRPO", "init_args": arguments},
        "data": {"class_path": "EnvironmentDataModule", "init_args": {"environment": "tiny.Letters", "dev_size": 5}},
        "trainer": {"max_steps": 2, "val_check_interval": 2, "precision": "32-true", "accelerator": "cpu"},
    }


if __name__ == "__main__":
    model = sys.argv[1]
    assert Path(rlvr_lightning.__file__).is_relative_to(Path.cwd())
    for kind in KINDS:
        fit = ["fit", "--config", json.dumps(config(model, kind))]
        assert main([*fit, "--output", kind]) == 0
        assert main([*fit, "--output", f"{kind}-longer", "--trainer.max_steps=4"]) == 0
    Path("results.json").write_text(json.dumps({"api": public_api(), "subclasses": subclasses(model)}))
