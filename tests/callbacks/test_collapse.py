import random
from types import SimpleNamespace

import pytest

from rlvr_lightning.callbacks import CollapseWarnings
from rlvr_lightning.environments import Environment, Episode, Score, Turn

HEALTHY = {"reward": 0.3, "accuracy": 0.2, "cut_off": 0.2, "equal": 0.4, "thought": 200}


def drive(callback, changes, steps=range(1, 201), seed=0):
    """Steps of 8 noisy groups, whose true means are HEALTHY's but for `changes(step)`."""
    rng, module = random.Random(seed), SimpleNamespace(data=SimpleNamespace(environment=Environment()))
    for step in steps:
        true = HEALTHY | changes(step)
        metrics = {f"train/{name}": sum(rng.random() < true[name] for _ in range(32)) / 32 for name in HEALTHY}
        turn = Turn([], f"<think>{'x' * rng.randint(0, 2 * true['thought'])}</think><answer>{'1' * 60}</answer>")
        rewards = [(0, int(rng.random() > true["equal"])) for _ in range(8)]
        groups = [[Episode({}, turns=[turn], score=Score(reward)) for reward in group] for group in rewards]
        trainer = SimpleNamespace(global_step=step)
        callback.on_train_batch_end(trainer, module, {"metrics": metrics, "groups": groups}, None, 0)


@pytest.mark.parametrize(
    ("changes", "since", "words"),
    [
        ({"thought": 0}, 50, ["reasoning has vanished", "--model.beta"]),
        ({"thought": 0}, 6, ["reasoning has vanished"]),
        ({"equal": 0.95}, 50, ["of groups have equal rewards", "--model.group_size"]),
        ({"equal": 0.95, "accuracy": 0.98}, 0, ["of groups have equal rewards", "harder tasks"]),
        ({"cut_off": 0.8}, 50, ["are cut off", "--model.max_new_tokens"]),
        ({"reward": 0.7}, 50, ["reward has risen", "accuracy has not", "--data.reward"]),
    ],
)
def test_each_warning_comes_once_even_across_a_resume(caplog, changes, since, words):
    for stop in since + 3, 150:  # before the warning, and after it
        caplog.clear()
        first, resumed = CollapseWarnings(), CollapseWarnings()
        drive(first, lambda step: changes if step > since else {}, range(1, stop))
        assert len(caplog.messages) == (stop == 150)
        resumed.load_state_dict(first.state_dict())
        drive(resumed, lambda step: changes, range(stop, 200))
        (message,) = caplog.messages
        assert all(word in message for word in words)


@pytest.mark.parametrize(
    "changes",
    [
        lambda step: {},
        lambda step: {"thought": 0, "equal": 1, "cut_off": 1} if step % 40 > 35 else {},
        lambda step: {"reward": 0.3 + step / 400, "accuracy": 0.2 + step / 400},
        lambda step: {"reward": 0.3 + step / 400, "accuracy": 0.98},
        lambda step: {"thought": 0},
        lambda step: {"thought": 200 if step < 50 else 80},
    ],
    ids=["noise", "spikes", "learning", "nothing left to learn", "never reasoned", "more concise"],
)
def test_silence(caplog, changes):
    for seed in range(3):
        drive(CollapseWarnings(), changes, seed=seed)
    assert not caplog.messages


def test_fit_warns_by_default_and_a_resumed_run_does_not_again(cli, model_folder):
    model = "--model=GRPO", f"--model.model_name_or_path={model_folder()}", "--model.max_new_tokens=1"
    data = "--data=CountdownDataModule", "--data.dev_size=1", "--data.tasks_per_step=1", "--data.system_prompt=Go"
    code, _, err = cli("fit", *model, *data, "--trainer.max_steps=21")
    assert code == 0 and err.count("Steps 1 to 20: 100% of groups") == err.count("are cut off") == 1
    code, out, err = cli("fit", "--ckpt_path=runs/fit-1/last.ckpt", "--trainer.max_steps=42")
    assert code == 0 and "step 42" in out and "Steps " not in err
