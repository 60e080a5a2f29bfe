"""A rank's share of a round of episodes, played now or ahead of its step."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch

from rlvr_lightning.engine.policy import Policy
from rlvr_lightning.engine.samplers import Sampler
from rlvr_lightning.environments import Environment, Episode, Task
from rlvr_lightning.environments.lanes import Lane
from rlvr_lightning.rollout import loop, scoring
from rlvr_lightning.rollout.limits import Limits
from rlvr_lightning.rollout.model_player import ModelPlayer

_SCORING = threading.Lock()  # a reward function may keep state, so rounds take turns at it


class Share(NamedTuple):
    episodes: list[Episode]
    tokens_computed: int


def play_share(
    source: AbstractContextManager[ModelPlayer],
    environment: Environment,
    episodes: list[Episode],
    own: slice,
    limits: Limits,
    scored: bool = True,
) -> Share:
    """Play and score `episodes[own]`. It tells no other rank of it, so any thread may do this."""
    with source as player:
        for episode in episodes:  # all ranks number the groups alike
            player.group_of(episode)
        before = player.sampler.computed
        loop.unroll(environment, player, episodes[own], limits, scored=True)
        computed = player.sampler.computed - before
    share = Share(episodes[own], computed)
    return score_share(environment, share, limits) if scored else share


def score_share(environment: Environment, share: Share, limits: Limits) -> Share:
    with _SCORING:
        scoring.score(environment, share.episodes, limits)
    return share


class Round(NamedTuple):
    tasks: list[Task]
    share: Future[Share]
    lane: Lane


class Lookahead:
    """Later steps' rounds, each in a thread. Together they keep within the limit on episodes under way."""

    def __init__(self, max_lag: int, limits: Limits) -> None:
        at_once = min(max_lag, limits.concurrency or max_lag)
        self._cancelled = threading.Event()
        concurrency = limits.concurrency and limits.concurrency // at_once
        self.limits = replace(limits, concurrency=concurrency, cancelled=self._cancelled)
        self.rounds: dict[int, Round] = {}  # by step
        self._max_lag = max_lag
        self._twins: dict[int, Policy] = {}
        self._room = threading.Semaphore(at_once)

    def twin_player(
        self, step: int, policy: Policy, version: int, player_of: Callable[[Sampler], ModelPlayer]
    ) -> AbstractContextManager[ModelPlayer]:
        """For the round of `step`: a player with a copy of the weights as they are now, to enter in its thread."""
        place = step % self._max_lag  # the round that had it before is over
        twin = self._twins[place] = self._twins.get(place) or policy.twin()
        twin.take_weights_of(policy)
        settings = policy.sampler_settings
        twin.sampler_settings = replace(settings, cache_gib=settings.cache_gib / self._max_lag, graphs=False)
        device = policy.network.device.type
        narrow = torch.is_autocast_enabled(device)  # each thread has its own

        @contextmanager
        def player() -> Iterator[ModelPlayer]:
            with torch.autocast(device, torch.bfloat16, enabled=narrow), twin.sampler(version) as sampler:
                yield player_of(sampler)

        return player()

    def start(self, step: int, tasks: list[Task], play: Callable[[Limits], Share]) -> None:
        def work() -> Share:
            with self._room:
                return play(self.limits)

        lane = Lane()
        self.rounds[step] = Round(list(tasks), lane.start(work), lane)
        lane.end()

    def take(self, step: int) -> Share:
        """Wait for a round. What went wrong in it is raised here."""
        share = self.rounds[step].share.result()
        del self.rounds[step]
        return share

    def wait(self) -> None:
        wait([each.share for each in self.rounds.values()])

    def close(self) -> None:
        """Drop the rounds under way, and let them close their worlds."""
        self._cancelled.set()  # an interrupt could fall between opening a world and noting it
        wait([each.share for each in self.rounds.values()], loop.CLOSING_SECONDS)
        for each in self.rounds.values():
            each.lane.interrupt()
        self.rounds = {}
