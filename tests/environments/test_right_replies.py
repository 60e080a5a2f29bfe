"""A right reply earns its reward, and functions from TRL and verl get what they get at home."""

import os
import signal

import math_verify
import pytest
from scripted import Says, play
from tiny import make_tokenizer

from rlvr_lightning.chat.chat import Chat
from rlvr_lightning.environments.prompt import Prompts


def earned(reward, reply, **row):
    environment = Prompts([reward], time_limit=None)
    return environment.score(environment.parse_task({"prompt": "?", **row}), [reply]).reward


@pytest.mark.parametrize(
    ("answer", "reply"),
    [
        ("$\\frac{3}{8}$", "So it is $\\frac{6}{16}$."),
        ("$12.50", "It costs 12.5 dollars."),
        ("\\boxed{2\\sqrt{5}}", "We get \\boxed{\\sqrt{20}}"),
        ("42", "First 6, then 7. The final answer is 42."),
        ("$\\{1, 4\\}$", "The set is $\\{4, 1\\}$."),
        ("$x^2 + 1$", "Thus $1 + x^2$ it is."),
        (0.25, "The chance is $\\frac14$."),
    ],
)
def test_math_verify_is_never_worse_than_the_library(answer, reply):
    assert math_verify.verify(math_verify.parse(str(answer)), math_verify.parse(reply))
    assert (
        earned("math_verify", reply, answer=answer) == 1 and earned("math_verify", "It is $977$.", answer=answer) == 0
    )


@pytest.mark.parametrize(
    ("reward", "answer", "reply", "value"),
    [
        ("math_verify", ["$\\frac{1}{3}$", "0.333"], "\\boxed{1/3}", 1),
        ("number", 24500, "\\boxed{24{,}500}", 1),
        ("number", 24500, "That is $24\\,500$.", 1),
        ("number", -0.75, "\\boxed{-\\dfrac{3}{4}}", 1),
        ("number", 3000, "3 \\times 10^{3}", 1),
        ("number", 18, "\\boxed{\\$18 \\text{ per m}^2}", 1),
        ("number", 3, "\\boxed{2\\sqrt{3}}", 0),
        ("number", 4, "\\frac{3}{4}", 0),
        ("exact_match", "Six and one.\n#### 7", "Six and one.\n#### 7", 1),
        ("exact_match", "Six and one.\n#### 7", "#### 8", 0),
    ],
)
def test_ready_made_rewards_read_what_people_write(reward, answer, reply, value):
    assert earned(reward, reply, Answer=answer) == value


def test_verls_batch_form():
    def batch(data_sources, solution_strs, ground_truths, extra_infos):
        assert (data_sources, extra_infos) == (["sums"], [{"split": "a"}])
        return [{"score": float(a == b)} for a, b in zip(solution_strs, ground_truths, strict=True)]

    assert earned(batch, "7", data_source="sums", extra_info={"split": "a"}, reward_model={"ground_truth": "7"}) == 1


def test_a_reward_file_may_import_its_neighbours(tmp_path):
    (tmp_path / "points_beside.py").write_text("POINTS = 3")
    (tmp_path / "judge.py").write_text("from .points_beside import POINTS\ndef pay(completions, **_): return [POINTS]")
    assert earned(f"{tmp_path}/judge.py:pay", "a") == 3


def test_a_reward_does_not_see_special_tokens_other_than_tags():
    def is_clean(completions, **_):
        return [float(text == "<think>a</think>7") for text in completions]

    chat = Chat(make_tokenizer(special=["<think>", "</think>"]))
    environment = Prompts([is_clean], time_limit=None)
    ids = chat.encode("<s><think>a</think><|im_start|>7<|im_end|>")
    assert play(chat, Says([ids]), environment, environment.parse_task({"prompt": "?"})).score.reward == 1


@pytest.mark.parametrize("name", ["SIGUSR1", "SIGTERM", "SIGHUP"])
def test_a_signal_to_the_whole_job_spares_the_rewards_process(name):
    environment = Prompts([lambda completions: [os.kill(os.getpid(), getattr(signal, name)) or os.getpid()]])
    task = environment.parse_task({"prompt": "?"})
    assert environment.score(task, ["a"]) == environment.score(task, ["a"])
    assert environment.score(task, ["a"]).reward != os.getpid()
