"""The one loop that plays episodes, for training, evaluation, collection and play."""

from collections.abc import Sequence
from concurrent.futures import wait

from rlvr_lightning.environments import Environment, Episode, Message, Task
from rlvr_lightning.rollout import scoring
from rlvr_lightning.rollout.episode import EpisodeRun
from rlvr_lightning.rollout.limits import OPEN_WORLDS, Limits
from rlvr_lightning.rollout.players import Player, seen
from rlvr_lightning.rollout.scheduler import Scheduler

STRICT = Limits()
CLOSING_SECONDS = 30  # that a round which has failed waits for its worlds to close


def play(
    environment: Environment, player: Player | None, episodes: list[Episode], limits: Limits = STRICT
) -> list[Episode]:
    """Play episodes to their end and score them, in place. With no player, only the turns that they have count."""
    unroll(environment, player, episodes, limits, scored=True)
    scoring.score(environment, episodes, limits)
    return episodes


def unroll(
    environment: Environment,
    player: Player | None,
    episodes: Sequence[Episode],
    limits: Limits = STRICT,
    scored: bool = False,
) -> list[EpisodeRun]:
    """Play all episodes at once, so that the player can batch its work. `scoring.score` comes next."""
    runs = [EpisodeRun(environment, episode, limits, player is not None) for episode in episodes]
    concurrency = limits.concurrency or (len(runs) if all(run.is_stateless for run in runs) else OPEN_WORLDS)
    desk = player.desk(environment) if player else None
    try:
        Scheduler([run.play(scored) for run in runs], desk, concurrency, limits).run(any(r.needs_thread for r in runs))
    finally:
        closing = [future for run in runs if (future := run.close())]
        if desk:
            desk.close()
        wait(closing, min(CLOSING_SECONDS, limits.time_limit or CLOSING_SECONDS))
    return runs


def score(environment: Environment, episodes: Sequence[Episode], limits: Limits = STRICT) -> None:
    """Score episodes that are played already, by replaying them."""
    play(environment, None, list(episodes), limits)


def begin(environment: Environment, episode: Episode, limits: Limits = STRICT) -> bool:
    """Write the conversation up to the episode's next turn, and tell whether there is one."""
    [run] = unroll(environment, None, [episode], limits.strict)
    return not run.is_over


def first_prompt(environment: Environment, task: Task, limits: Limits = STRICT) -> list[Message]:
    """What the player is shown first. A world is opened for it, and closed again."""
    episode = Episode(task)
    begin(environment, episode, limits)
    return seen(environment, episode)
