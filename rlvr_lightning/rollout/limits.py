"""How many episodes play at once, how long their code may take, and how many may fail."""

import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rlvr_lightning.environments import Episode
from rlvr_lightning.errors import RunStopped, log, printable, require

RECENT_STEPS = 10


@dataclass(frozen=True)
class Limits:
    """`EnvironmentDataModule` describes these. By default nothing is limited, and the first failure is raised."""

    concurrency: int | None = None
    time_limit: float | None = None
    max_failed_share: float = 0.0
    cancelled: threading.Event | None = None  # another thread sets it to end a round early

    def __post_init__(self) -> None:
        seconds = self.time_limit
        require(self.concurrency is None or self.concurrency >= 1, "--data.concurrency must be at least 1, or null.")
        require(seconds is None or 0 < seconds <= 86400, "--data.time_limit must be 0 to 86400 s, or null.")
        require(0 <= self.max_failed_share <= 1, "--data.max_failed_share must be from 0 to 1.")

    @property
    def strict(self) -> "Limits":
        """For work that is short, or that must be whole."""
        return replace(self, max_failed_share=0.0)


class FailureWatch:
    """Reports a run's first failed episode, and stops the run when there are too many."""

    def __init__(self) -> None:
        self._told = False
        self._recent: deque[list[list[bool]]] = deque(maxlen=RECENT_STEPS)

    def check_step(self, groups: Sequence[Sequence[Episode]], share: float) -> None:
        """Judge the recent steps together."""
        self._recent.append([[bool(episode.error) for episode in group] for group in groups])
        recent = [group for step in self._recent for group in step]
        self._check([episode for group in groups for episode in group], recent, share, "recent episodes")

    def check_set(self, episodes: Sequence[Episode], share: float) -> None:
        """Judge an evaluation or a collection by itself."""
        self._check(episodes, [[bool(episode.error)] for episode in episodes], share, "episodes")

    def _check(self, episodes: Sequence[Episode], groups: list[list[bool]], share: float, name: str) -> None:
        first = next((episode for episode in episodes if episode.error), None)
        if first is None:
            return
        failed = sum(map(sum, groups))
        total = sum(map(len, groups))
        is_widespread = sum(map(any, groups)) > 1  # one bad task can be much of a small batch
        if failed == total or (is_widespread and failed > share * total):
            self._recent.clear()
            limit = "" if failed == total else f", which is over --data.max_failed_share ({share:g})"
            raise RunStopped(f"{failed} of {total} {name} failed{limit}. {first.error}")
        if not self._told:
            self._told = True
            note = "The episode is left out. Later failures are only counted, as `failed`."
            log.warning(printable(f"{first.error} {note}\n{first.traceback}".rstrip()))
