"""Sampling ahead of the update."""

import json
import threading

import pytest
import tiny
import torch
from lightning.pytorch import Callback, Trainer
from small_runs import differences, lines, recipe

from rlvr_lightning import UserError
from rlvr_lightning.callbacks import Revisit
from rlvr_lightning.datamodules import EnvironmentDataModule
from rlvr_lightning.environments import Feedback, World
from rlvr_lightning.modules import DAPO, PolicyGradient
from rlvr_lightning.modules.step import episodes_of, trace_of

pytestmark = pytest.mark.slow
QUIET = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)


class Steps(Callback):
    """Keeps each step's tasks and outputs, the policy that it began with, and its gradient."""

    def __init__(self):
        self.tasks, self.outputs, self.policies, self.gradients = [], [], [], []

    def on_train_start(self, trainer, module):
        trained = {name: weight for name, weight in module.policy.named_parameters() if weight.requires_grad}
        keep = lambda *_: self.gradients.append({name: weight.grad.clone() for name, weight in trained.items()})  # noqa: E731
        trainer.optimizers[0].register_step_pre_hook(keep)

    def on_train_batch_start(self, trainer, module, batch, *_):
        self.tasks.append([task["id"] for task in batch])
        self.policies.append(module.policy.twin())

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.outputs.append(outputs)


def train(module, environment=None, steps=5, callbacks=(), **data):
    watch = Steps()
    trainer = Trainer(accelerator="cpu", max_steps=steps, limit_val_batches=0, callbacks=[*callbacks, watch], **QUIET)
    trainer.fit(module, EnvironmentDataModule(environment or tiny.Letters(2), 2, dev_size=1, **data))
    return watch


def module_of(folder, kind=PolicyGradient, **settings):
    return kind(folder, **{"group_size": 3, "max_new_tokens": 4, "learning_rate": 2e-2, "max_lag": 1, **settings})


@pytest.mark.parametrize(
    ("model", "changes"),
    [("qwen3_5", {}), ("lfm2", {"lora_rank": 2, "activation_checkpointing": True}), ("qwen2", {"token_tree": False})],
)
def test_old_weights_write_the_replies_and_a_truncated_ratio_weights_them(model_folder, model, changes):
    watch = train(module_of(model_folder(model), max_lag=2, importance_cap=1.2, max_grad_norm=None, **changes))
    assert [outputs["metrics"]["train/lag"] for outputs in watch.outputs] == [0, 1, 2, 2, 2]
    episodes = episodes_of(watch.outputs[3]["groups"])
    assert {turn.version for episode in episodes for turn in episode.turns} == {1}
    sampled = torch.tensor([logp for episode in episodes for turn in episode.turns for logp in turn.logprobs])
    old, now = (watch.policies[step](list(map(trace_of, episodes)))[0] for step in (1, 3))
    assert (old - sampled).abs().max() < 1e-4 < 0.1 < (now - sampled).abs().max()

    advantages = torch.tensor(watch.outputs[3]["advantages"]).flatten()
    advantages = advantages.repeat_interleave(torch.tensor([episode.num_tokens for episode in episodes]))
    ratio = (now.detach() - sampled).exp()
    (-ratio.clamp(max=1.2) * advantages * now).mean().backward()
    expected = {name: weight.grad for name, weight in watch.policies[3].named_parameters() if weight.requires_grad}
    assert tiny.relative_gap(watch.gradients[3], expected) < 1e-4
    share = watch.outputs[3]["metrics"]["train/truncated_share"]
    assert 0 < share == pytest.approx((ratio > 1.2)[advantages != 0].float().mean())


class Tracked(tiny.Letters):
    """Worlds of one turn, which call `during(task)` as they act."""

    def __init__(self, during=lambda task: None):
        super().__init__()
        self.during, self.open_worlds, self.most = during, [], 0

    def open(self, task):
        owner = self

        class One(World):
            def start(self):
                return owner.start(task)

            def act(self, reply):
                owner.during(task)
                return Feedback(reward=owner.score(task, [reply["content"]]).reward, done=True)

            def close(self):
                owner.open_worlds.remove(self)

        self.open_worlds.append(world := One())
        self.most = max(self.most, len(self.open_worlds))
        return world


def test_the_next_steps_worlds_are_at_work_during_the_update(model_folder):
    acting, updating = threading.Event(), threading.Event()

    class Meeting(Callback):
        def on_before_backward(self, *_):
            updating.set()
            assert acting.wait(60)

    def during(task):
        if task["id"].startswith("train-1"):
            acting.set()
            assert updating.wait(60)

    train(module_of(model_folder()), Tracked(during), steps=2, callbacks=[Meeting()], max_failed_share=0)


def test_a_failure_leaves_no_world_open(model_folder):
    acting = threading.Event()

    class Failing(Callback):
        def on_before_backward(self, *_):
            assert acting.wait(60)
            raise KeyError("in the update")

    def during(task):
        while not task["id"].startswith("train-0"):
            acting.set()
            threading.Event().wait(0.01)

    environment = Tracked(during)
    with pytest.raises(KeyError, match="in the update"):
        train(module_of(model_folder(), max_lag=2), environment, callbacks=[Failing()])
    assert environment.most > 0 and not environment.open_worlds


def test_concurrency_counts_all_steps_under_way(model_folder):
    environment = Tracked()
    train(module_of(model_folder(), DAPO, max_lag=3), environment, concurrency=2)
    assert environment.most == 2


def test_revisited_tasks_join_the_steps_that_are_not_yet_sampled(model_folder, caplog):
    watch = train(module_of(model_folder()), steps=4, callbacks=[Revisit(below=2, share=0.5)])
    played = [[group[0].task["id"] for group in outputs["groups"]] for outputs in watch.outputs]
    assert played == watch.tasks and not caplog.text.count("sampled again")
    assert [sum(name.startswith("train-0") for name in names) for names in played] == [2, 0, 1, 1]


def test_tasks_that_change_too_late_are_sampled_again(model_folder, caplog):
    class Swapping(Callback):
        def on_train_batch_start(self, trainer, module, batch, *_):
            batch[0] = {"id": "swapped", "number": 1}

    watch = train(module_of(model_folder()), steps=3, callbacks=[Swapping()])
    assert {outputs["groups"][0][0].task["id"] for outputs in watch.outputs} == {"swapped"}
    assert caplog.text.count("sampled again") == 1


def test_a_resume_from_an_evaluation_is_exact_and_any_other_loses_no_step(cli, model_folder, monkeypatch):
    fit = ["fit", *recipe(model_folder(), max_lag=2, data={"concurrency": 2}), "--trainer.val_check_interval", 3]
    for folder, steps in ("whole", 6), ("parts", 3), ("parts", 6):
        assert cli(*fit, "--trainer.max_steps", steps, "--output", folder)[0] == 0
    assert [row["train/lag"] for row in lines("whole/metrics.jsonl")] == [0, 1, 2] * 2
    assert differences("whole", "parts") == []

    monkeypatch.setenv("TROUBLE", "0 train-0 SIGTERM")
    assert [cli(*fit, "--trainer.max_steps", 6, "--output", "broken")[0] for _ in range(2)] == [143, 0]
    assert [row["train/lag"] for row in lines("broken/metrics.jsonl")] == [0, 0, 1, 0, 1, 2]
    tasks = [[row["id"] for row in lines(f"{folder}/episodes.jsonl")] for folder in ("whole", "broken")]
    assert tasks[0] == tasks[1]


@pytest.mark.parametrize("settings", [{"max_lag": -1}, {"max_lag": 1000}, {"importance_cap": 0.5}], ids=json.dumps)
def test_bad_settings(settings):
    with pytest.raises(UserError, match=next(iter(settings))):
        PolicyGradient("unused", **settings)
