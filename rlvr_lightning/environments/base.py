"""What a task's author writes, and the records that an episode leaves."""

import json
import random
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from rlvr_lightning.errors import UserError

Message = dict[str, str]
"""A chat message: `role` and `content`."""

Task = dict[str, Any]
"""A puzzle or a game's set-up, as JSON-like data. The DataModule adds an `id` where there is none."""


@dataclass(frozen=True)
class Score:
    """An episode's reward, which trains, and its metrics, which are only reported.

    Each metric is averaged over the episodes that have it. A `bool` is a share and gets a confidence interval.
    Name the parts of the reward `reward/...`.
    """

    reward: float
    metrics: dict[str, float | bool] = field(default_factory=dict)


@dataclass(frozen=True)
class Turn:
    """One reply. Only a local model fills in the token fields."""

    prompt: list[Message]  # what the player saw
    text: str
    num_tokens: int = 0
    cut_off: bool = False
    context: tuple[int, ...] = ()  # the prompt's ids
    ids: tuple[int, ...] = ()  # as sampled, with the stop token
    logprobs: tuple[float, ...] = ()
    entropy: float = 0.0  # summed over the reply


@dataclass
class Episode:
    """One attempt at a task. Given some turns at the outset, it is played on from there."""

    task: Task
    seed: int = 0  # of the player's random draws
    turns: list[Turn] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)  # the whole conversation so far
    score: Score = Score(0.0)
    out_of_room: bool = False  # ended by the limit on an episode's tokens

    @property
    def replies(self) -> list[str]:
        return [turn.text for turn in self.turns]

    @property
    def num_tokens(self) -> int:
        return sum(turn.num_tokens for turn in self.turns)

    @property
    def cut_off(self) -> bool:
        return self.out_of_room or any(turn.cut_off for turn in self.turns)


Play = Callable[[list[Episode]], list[Episode]]
"""Plays episodes to their end and returns them scored, in order."""


class Environment:
    """A task's rules. Write `make_task` (unless tasks come from a file), `start` and `score`; for several turns, also
    `respond` and `max_turns`.

    An environment keeps no state: every method is a function of the task and of the replies so far.
    """

    max_turns: int = 1

    objective: str = "accuracy"
    """The metric that picks `best.ckpt`. Where episodes do not report it, the reward does."""

    def make_task(self, rng: random.Random) -> Task:
        """Draw a task, with `rng` as the only source of chance."""
        raise UserError(f"{type(self).__name__} makes no tasks. Set --data.train_file, or write its make_task().")

    def start(self, task: Task) -> list[Message]:
        """The opening messages."""
        raise UserError(f"{type(self).__name__} needs a start(task) method that returns the opening messages.")

    def respond(self, task: Task, replies: list[str]) -> str | None:
        """The answer to the latest reply, or None when the episode is over."""
        return None

    def score(self, task: Task, replies: list[str]) -> Score | float:
        """Judge a finished episode. A bare number is a reward, and counts as correct from 1 upwards."""
        raise UserError(f"{type(self).__name__} needs a score(task, replies) method that returns the reward.")

    # The rest is optional.

    def make_tasks(self, rng: random.Random, count: int, split: str) -> list[Task]:
        """Draw one step's tasks (split `train`) or a whole `dev` or `test` set. Override it to stratify."""
        return [self.make_task(rng) for _ in range(count)]

    def parse_task(self, row: dict[str, Any]) -> Task:
        """Turn a file's row into a task. A ValueError or KeyError is reported with the file and line."""
        return row

    def identity(self, task: Task) -> Hashable:
        """Tasks with the same identity stay in one split. None puts a task under no such rule."""
        return json.dumps({key: value for key, value in task.items() if key != "id"}, sort_keys=True, default=str)

    def view(self, messages: list[Message]) -> list[Message]:
        """The part of the conversation that the player sees."""
        return messages

    def score_all(self, episodes: Sequence[Episode]) -> list[Score]:
        """Judge many episodes. Override it to work in batches or to use token counts."""
        scores = []
        for episode in episodes:
            try:
                score = self.score(episode.task, episode.replies)
                scores.append(score if isinstance(score, Score) else Score(float(score), {"accuracy": score >= 1}))
            except UserError:
                raise
            except Exception as error:
                where = f"{type(self).__name__}.score failed on task {episode.task.get('id')}"
                raise UserError(f"{where}: {error!r}. It must return a number or a Score for any reply.") from error
        return scores

    def solve(self, task: Task, replies: list[str], rng: random.Random) -> str:
        """A teacher's next reply."""
        raise UserError(f"{type(self).__name__} has no solver. Choose another player, or write its solve().")

    def guess(self, task: Task, replies: list[str], rng: random.Random) -> str:
        """A well-formed next reply, chosen at random."""
        raise UserError(f"{type(self).__name__} has no random player. Choose another, or write its guess().")

    def examine(self, play: Play) -> tuple[dict[str, float], dict[str, list[dict[str, Any]]]]:
        """A further evaluation that picks its own episodes: its metrics, and rows to save by file name."""
        return {}, {}
