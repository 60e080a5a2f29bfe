"""When a user's code fails on some episodes: saying where, and finding out which."""

import time
import traceback
from collections.abc import Callable, Sequence

from rlvr_lightning.environments.base import Episode, Score
from rlvr_lightning.errors import UserError, described

MAX_SLOW_FAILURES = 6  # each may have taken the whole time limit
SLOW_SECONDS = 0.9

ScoreAll = Callable[[Sequence[Episode]], Sequence[Score]]


class EpisodeError(UserError):
    """An environment or a reward has failed. A run can go on without the episodes concerned."""

    def __init__(self, message: str, details: str = "") -> None:
        super().__init__(message)
        self.details = details  # the traceback
        self.outcomes: list[Score | EpisodeError] | None = None  # for each episode of a batch, once that is known

    @classmethod
    def of(cls, error: BaseException, method: str, episodes: Sequence[Episode]) -> "EpisodeError":
        """For whatever `method` raised."""
        if isinstance(error, EpisodeError):
            return error
        cause = str(error).rstrip(".") if isinstance(error, UserError) else described(error)
        details = "".join(traceback.format_exception(error))
        return cls(f"{method} failed on {tasks_of(episodes)}: {cause}.", details)


def tasks_of(episodes: Sequence[Episode]) -> str:
    names = list(_by_task(episodes))
    return f"task {names[0]}" if len(names) == 1 else f"the batch of {len(names)} tasks that starts with {names[0]}"


def _by_task(episodes: Sequence[Episode]) -> dict[str, list[Episode]]:
    groups: dict[str, list[Episode]] = {}
    for episode in episodes:
        groups.setdefault(str(episode.task.get("id")), []).append(episode)
    return groups


def narrowed(error: EpisodeError, score_all: ScoreAll, episodes: Sequence[Episode]) -> EpisodeError:
    """`score_all` has raised `error` on these episodes. Call it again on fewer, and fill in the `outcomes`.

    Groups stay together where they can, since a reward may compare a group's replies.
    """
    if error.outcomes is not None:
        return error
    search = _Search(score_all)
    groups = list(_by_task(episodes).values())
    failures = [error] if len(groups) == 1 else [search.attempt(group) for group in groups]
    for group, failure in zip(groups, failures, strict=True):
        if failure:
            search.split(group, failure)
    first = next(filter(None, failures), error)
    found = EpisodeError(str(first), first.details)
    found.outcomes = [search.outcomes[id(episode)] for episode in episodes]
    return found


class _Search:
    """It gives up on a function that keeps hanging: all that is left then counts as failed."""

    def __init__(self, score_all: ScoreAll) -> None:
        self.score_all = score_all
        self.outcomes: dict[int, Score | EpisodeError] = {}
        self.slow_failures: list[EpisodeError] = []

    def attempt(self, episodes: Sequence[Episode]) -> EpisodeError | None:
        if len(self.slow_failures) >= MAX_SLOW_FAILURES:
            return self.slow_failures[0]
        start = time.monotonic()
        try:
            self.outcomes |= zip(map(id, episodes), self.score_all(episodes), strict=True)
        except EpisodeError as error:
            if time.monotonic() - start > SLOW_SECONDS:
                self.slow_failures.append(error)
            return error
        return None

    def split(self, group: list[Episode], failure: EpisodeError) -> None:
        """Keep those episodes of a failed group that pass alone, if they then pass together."""
        sound = [episode for episode in group if len(group) > 1 and not self.attempt([episode])]
        if len(sound) > 1 and self.attempt(sound):
            sound = []
        self.outcomes |= dict.fromkeys(set(map(id, group)) - set(map(id, sound)), failure)
