"""The one loop that plays episodes, for training, evaluation, collection and play."""

from collections.abc import Sequence
from concurrent.futures import wait
from functools import partial

from rlvr_lightning.environments import Environment, Episode, Message, Mix, Score, Task
from rlvr_lightning.environments.base import as_score
from rlvr_lightning.environments.failures import EpisodeError, narrowed
from rlvr_lightning.environments.mix import labelled
from rlvr_lightning.environments.prompt import Prompts
from rlvr_lightning.errors import log, printable, require
from rlvr_lightning.rollout.episode import EpisodeRun
from rlvr_lightning.rollout.lanes import call_within
from rlvr_lightning.rollout.limits import Limits
from rlvr_lightning.rollout.players import Player, seen
from rlvr_lightning.rollout.scheduler import Scheduler

STRICT = Limits()
OPEN_WORLDS = 256  # at once, unless `concurrency` says otherwise
CLOSING_SECONDS = 30  # that a round which has failed waits for its worlds to close


def play(
    environment: Environment, player: Player | None, episodes: list[Episode], limits: Limits = STRICT
) -> list[Episode]:
    """Play episodes to their end and score them, in place. With no player, only the turns that they have count."""
    finish(environment, unroll(environment, player, episodes, limits, scored=True))
    return episodes


def unroll(
    environment: Environment,
    player: Player | None,
    episodes: Sequence[Episode],
    limits: Limits = STRICT,
    scored: bool = False,
) -> list[EpisodeRun]:
    """Play all episodes at once, so that the player can batch its work. To score them, `finish` the result."""
    runs = [EpisodeRun(environment, episode, limits, player is not None) for episode in episodes]
    concurrency = limits.concurrency or (len(runs) if all(run.is_stateless for run in runs) else OPEN_WORLDS)
    desk = player.desk(environment) if player else None
    try:
        Scheduler([run.play(scored) for run in runs], desk, concurrency, limits).run()
    finally:
        closing = [future for run in runs if (future := run.close())]
        if desk:
            desk.close()
        wait(closing, min(CLOSING_SECONDS, limits.time_limit or CLOSING_SECONDS))
    return runs


def finish(environment: Environment, runs: Sequence[EpisodeRun]) -> None:
    """Add the environment's own score to the episodes that have one. It needs no player."""
    by_part: dict[int, list[EpisodeRun]] = {}
    for run in runs:
        if run.is_scored_by_environment and not run.episode.error:
            by_part.setdefault(id(run.part), []).append(run)
    for same in by_part.values():
        part = same[0].part
        limits = same[0].limits
        if type(part).score_all is Environment.score_all:
            judges = [EpisodeRun(part, run.episode, limits).score() for run in same]
            Scheduler(judges, None, limits.concurrency or OPEN_WORLDS, limits).run()
        else:
            _score_together(part, same, limits)
    for run in runs if isinstance(environment, Mix) else ():
        run.episode.score = labelled(run.episode.task, run.episode.score)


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


def _score_together(part: Environment, runs: list[EpisodeRun], limits: Limits) -> None:
    episodes = [run.episode for run in runs]
    seconds = None if isinstance(part, Prompts) else limits.time_limit  # its rewards have the limit, each by itself
    score_all = partial(_score_all, part, seconds)
    outcomes: Sequence[Score | EpisodeError]
    try:
        outcomes = score_all(episodes)
    except EpisodeError as error:
        found = narrowed(error, score_all, episodes)
        if not limits.max_failed_share:
            raise found from error
        outcomes = found.outcomes or []
        if all(isinstance(outcome, Score) for outcome in outcomes):
            log.warning(printable(f"{found} It did not fail when it was called again, so no episode is left out."))
    for run, outcome in zip(runs, outcomes, strict=True):
        try:
            run.add(outcome) if isinstance(outcome, Score) else run.fail(outcome)
        except EpisodeError as error:
            run.fail(error)


def _score_all(part: Environment, seconds: float | None, episodes: Sequence[Episode]) -> list[Score]:
    try:
        scores = list(map(as_score, call_within(seconds, part.score_all, episodes)))
        require(len(scores) == len(episodes), f"it gave {len(scores)} scores for {len(episodes)} episodes.")
    except (Exception, SystemExit) as error:
        raise EpisodeError.of(error, f"{type(part).__name__}.score_all", episodes) from error
    return scores
