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


def test_the_objective_needs_the_right_answer_and_true_steps():
    game, right = WorkedCountdown(), "<answer>(3 + 7) * 8</answer>"
    replies = {
        f"<think>3 + 7 = 10, 10 * 8 = 80</think>{right}": True,
        right: False,
        "<think>3 + 7 = 10, 10 + 8 = 18</think><answer>3 + 7 + 8</answer>": False,
    }
    assert {reply: game.score(PUZZLE, [reply]).metrics[game.objective] for reply in replies} == replies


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


def test_a_teacher_that_misses_still_works_truly():
    game, rng = WorkedCountdown(teacher_misses=0.25), random.Random(0)
    scores = [game.score(task, [game.solve(task, [], rng)]).metrics for task in game.make_tasks(rng, 200, "dev")]
    misses = [score for score in scores if not score["accuracy"]]
    assert all(score["worked_steps"] for score in scores) and 30 < len(misses) < 70
    assert all(score["reward/closeness"] > 0.31 for score in misses)  # within 10 of the target


def test_with_nothing_in_reach_near_the_target_the_teacher_hits_it():
    game, task = WorkedCountdown(teacher_misses=1), {"numbers": [50, 60], "target": 3000}
    assert game.score(task, [game.solve(task, [], random.Random(0))]).metrics["accuracy"]


@pytest.mark.parametrize(("name", "value"), [("steps_reward", -1), ("teacher_misses", 1.5)])
def test_a_setting_out_of_range_is_refused(name, value):
    with pytest.raises(UserError, match=name):
        WorkedCountdown(**{name: value})
