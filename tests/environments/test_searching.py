import random
import re
from fractions import Fraction

import pytest

from rlvr_lightning import UserError
from rlvr_lightning.environments import SearchCountdown, last_block
from rlvr_lightning.environments.countdown.expressions import evaluate


def test_a_search_with_a_dead_end():
    reply = SearchCountdown(teacher_noise=0).solve({"numbers": [2, 9, 10], "target": 28}, [], random.Random(0))
    assert reply == "<think>28/2=14: 10+9=19\n28-10=18: 9*2=18</think>\n<answer>(9*2)+10</answer>"


def test_each_step_is_true_and_an_answer_is_right_or_missing():
    game = SearchCountdown()
    solved = []
    for seed, task in enumerate(game.make_tasks(random.Random(0), 300, "dev")):
        reply = game.solve(task, [], random.Random(seed))
        steps = last_block(reply, "think")
        assert 1 <= len(steps.splitlines()) <= 8
        assert all(evaluate(left)[0] == Fraction(right) for left, right in re.findall(r"(\d+\D\d+)=(\d+)", steps))
        solved.append(game.score(task, [reply]).metrics["accuracy"])
        assert solved[-1] == bool(last_block(reply, "answer"))
    assert 0.6 < sum(solved) / len(solved) < 0.8 and any(solved[-60:])  # imperfect, yet with some hard puzzles


@pytest.mark.parametrize("task", [{"numbers": [6, 3], "target": 2}, {"numbers": [0, 0, 5], "target": 5}])
def test_two_numbers_and_zeros(task):
    game = SearchCountdown()
    assert game.score(task, [game.solve(task, [], random.Random(0))]).metrics["format_rate"]


@pytest.mark.parametrize("settings", [{"teacher_lines": 0}, {"teacher_noise": -1}])
def test_a_setting_out_of_range_is_refused(settings):
    with pytest.raises(UserError, match=next(iter(settings))):
        SearchCountdown(**settings)
