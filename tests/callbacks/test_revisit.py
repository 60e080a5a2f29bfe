import json

import pytest
import tiny
from lightning.pytorch import Callback, Trainer
from small_runs import conversations, differences, recipe

from rlvr_lightning import UserError
from rlvr_lightning.callbacks import Revisit
from rlvr_lightning.datamodules import EnvironmentDataModule
from rlvr_lightning.environments import Score
from rlvr_lightning.modules import GRPO

QUIET = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)


class Scripted(tiny.Letters):
    """A task in `failures` has that many more groups in which two of three episodes fail. In the others, one does."""

    def __init__(self, failures):
        super().__init__()
        self.failures = failures

    def score_all(self, episodes):
        rewards = []
        for episode in episodes[::3]:
            left = self.failures.get(name := episode.task["id"], 0)
            self.failures[name] = left - 1
            rewards += [0.0, 9.0, 0.4 if left > 0 else 0.5]
        return list(map(Score, rewards))


def old_tasks(folder, environment, revisit):
    """For each of 5 steps of 4 tasks, those that came from an earlier step."""
    found = []

    class Watch(Callback):
        def on_train_batch_end(self, trainer, module, outputs, *_):
            names = [group[0].task["id"] for group in outputs["groups"]]
            assert len(set(names)) == 4
            found.append(sorted(name for name in names if not name.startswith(f"train-{len(found)}.")))

    trainer = Trainer(accelerator="cpu", max_steps=5, limit_val_batches=0, callbacks=[revisit, Watch()], **QUIET)
    trainer.fit(GRPO(folder, 0.2, group_size=3, max_new_tokens=1), EnvironmentDataModule(environment, 4, dev_size=1))
    return found


A, B, C = (f"train-0.0-0000{place}" for place in range(3))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"share": 0.75}, [[], [A, B, C], [A], [], []]),
        ({"share": 0.25}, [[], [A], [B], [C], [A]]),
        ({"share": 0.25, "capacity": 2}, [[], [B], [C], [], []]),
        ({"below": 0.4}, [[]] * 5),
    ],
)
def test_a_task_returns_until_most_of_its_group_succeeds(model_folder, settings, expected):
    assert old_tasks(model_folder(), Scripted({A: 2, B: 1, C: 1}), Revisit(**settings)) == expected


def flags(**settings):
    callback = {"class_path": "rlvr_lightning.callbacks.Revisit", "init_args": {"share": 0.5, **settings}}
    return "--trainer.callbacks", json.dumps([callback])


def test_waiting_tasks_survive_a_resume(cli, model_folder):
    command = "fit", *recipe(model_folder())
    assert cli(*command, "--output", "without")[0] == cli(*command, *flags(below=2), "--output", "whole")[0] == 0
    assert cli(*command, *flags(below=2), "--output", "parts", "--trainer.max_steps", 2)[0] == 0
    assert cli("fit", "--ckpt_path", "parts/last.ckpt", "--trust_checkpoint", "--trainer.max_steps", 4)[0] == 0
    assert differences("whole", "parts") == [] and "last.ckpt" in differences("whole", "without")


@pytest.mark.parametrize(
    ("kind", "settings", "words"),
    [
        ("SFT", {}, "needs rewards"),
        ("GRPO", {"share": 0.1}, "room for no task"),
        ("GRPO", {"share": 1}, "below 1"),
        ("GRPO", {"capacity": 0}, "at least 1"),
    ],
)
def test_settings_that_cannot_work_are_refused(cli, model_folder, kind, settings, words):
    data = {"train_file": conversations("sft.jsonl")} if kind == "SFT" else {}
    code, _, err = cli("fit", *recipe(model_folder(), kind, data=data), *flags(**settings))
    assert code == 2 and words in err


def test_tasks_that_no_checkpoint_could_hold_are_refused_at_the_start(model_folder):
    class Sets(tiny.Letters):
        def make_task(self, rng):
            return {"number": {rng.random()}}

    with pytest.raises(UserError, match="plain data"):
        old_tasks(model_folder(), Sets(), Revisit())
