import random

import pytest

from rlvr_lightning import UserError
from rlvr_lightning.environments import Countdown, WorkedCountdown

PUZZLE = {"numbers": [3, 7, 8], "target": 80}


@pytest.mark.parametrize(
    ("steps", "answer", "worked"),
    [
        ("3 + 7 = 10, 10 * 8 = 80", "(3 + 7) * 8", True),
        ("7+3=10\n8*10=80", "(3 + 7) * 8", True),
        ("3 - 7 = -4, 8 / (-4) = -2", "8 / (3 - 7)", True),  # true steps to a wrong answer
        ("3 / 7 = 3/7, (3/7) * 8 = 24/7", "3 / 7 * 8", True),
        ("", "(3 + 7) * 8", False),
        ("I add and multiply.", "(3 + 7) * 8", False),
        ("3 + 7 = 10", "(3 + 7) * 8", False),
        ("3 + 7 = 10", "3 + 7", False),
        ("3 * 7 = 10, 10 * 8 = 80", "(3 + 7) * 8", False),
        ("3 + 7 = 10, 10 + 8 = 80", "(3 + 7) * 8", False),
        ("3 + 7 = 10, 10 + 8 = 18", "(3 + 7) * 8", False),
        ("5 + 5 = 10, 10 * 8 = 80", "(3 + 7) * 8", False),
        ("7 + 7 = 14, 14 + 8 = 22", "7 + 7 + 8", False),
        ("3 + 7 = 10, 10 * 8 = 80", "80", False),
        ("3 + 7 = 10, 10 * 8 = 80, 80 * 1 = 80", "(3 + 7) * 8", False),
        ("3 + 7 = 10/0, 10 * 8 = 80", "(3 + 7) * 8", False),
        ("3 + 7 = " + "1" * 5000, "(3 + 7) * 8", False),
        ("nothing", "nothing", False),
    ],
    ids=lambda value: str(value)[:30],
)
def test_only_true_steps_from_the_numbers_to_the_answer_earn_more(steps, answer, worked):
    reply = [f"<think>{steps}</think>\n<answer>{answer}</answer>"]
    score, plain = WorkedCountdown(0.25).score(PUZZLE, reply), Countdown().score(PUZZLE, reply)
    assert score.metrics["worked_steps"] is worked and score.reward == plain.reward + 0.25 * worked
    assert plain.metrics.items() <= score.metrics.items()


def test_a_step_that_divides_by_zero_is_false():
    reply = "<think>2 - 2 = 0, 5 / 0 = 0</think><answer>(2 - 2) * 5</answer>"
    assert not WorkedCountdown().score({"numbers": [2, 2, 5], "target": 0}, [reply]).metrics["worked_steps"]


def test_the_solvers_steps_pass_and_it_can_leave_them_out():
    game, terse, rng = WorkedCountdown(), Countdown(teacher_thinks=False), random.Random(0)
    for task in [*game.make_tasks(rng, 100, "dev"), {"numbers": [3, 3, 8, 8], "target": 24}]:
        reply = game.solve(task, [], rng)
        assert game.score(task, [reply]).reward == pytest.approx(1.5)
        assert terse.solve(task, [], rng) == reply.partition("</think>\n")[2]
        assert terse.guess(task, [], rng).startswith("<answer>")


def test_a_negative_reward_for_steps_is_refused():
    with pytest.raises(UserError, match="steps_reward"):
        WorkedCountdown(-1)
