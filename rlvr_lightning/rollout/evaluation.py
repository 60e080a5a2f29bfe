"""Scoring any player on a set of tasks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from rlvr_lightning.engine.ranks import failing_together, from_all_ranks, own_rank
from rlvr_lightning.environments import Environment, Episode, Outcome, Task
from rlvr_lightning.environments.base import Play
from rlvr_lightning.environments.limits import Limits
from rlvr_lightning.environments.records import groups_of
from rlvr_lightning.environments.rewards import scoring
from rlvr_lightning.errors import RunStopped, log, require
from rlvr_lightning.files import write_json, write_jsonl
from rlvr_lightning.rollout import outcomes
from rlvr_lightning.rollout.degeneration import degenerate_replies, has_long_reply
from rlvr_lightning.rollout.expected import expected_of
from rlvr_lightning.rollout.failure_watch import FailureWatch
from rlvr_lightning.rollout.loop import STRICT
from rlvr_lightning.rollout.metrics import by_set, split_by_set, summarize
from rlvr_lightning.rollout.outcomes import Tally
from rlvr_lightning.seeds import derive

PREDICTIONS = "predictions.jsonl"
FAILED = "failed.jsonl"
SAMPLES = "samples.jsonl"
CHUNK = 128  # episodes between reports of progress

Measure = Callable[[Sequence[Episode]], dict[str, float]]


@dataclass
class Evaluation:
    """A player's scores, and the rows to save beside them, by file name."""

    metrics: dict[str, float]
    files: dict[str, list[dict[str, Any]]]
    tallies: dict[str, Tally] = field(default_factory=dict)  # of the reward and the objective, to rank it by
    degenerate: dict[str, list[str]] = field(default_factory=dict)  # the replies that each of those metrics counts

    def write(self, folder: Path) -> None:
        for name in FAILED, SAMPLES:  # an earlier evaluation's
            (folder / name).unlink(missing_ok=True)
        for name, rows in self.files.items():
            write_jsonl(folder / name, rows)
        write_json(folder / "metrics.json", self.metrics)  # last, so that it marks a whole evaluation


def prediction(episode: Episode) -> dict[str, Any]:
    """An episode as a row of predictions.jsonl."""
    row = {
        "id": episode.task["id"],
        "messages": episode.messages,
        "completion": episode.replies[-1] if episode.turns else "",
        "num_turns": len(episode.turns),
        "num_tokens": episode.num_tokens,
        "cut_off": episode.cut_off,
        "reward": episode.score.reward,
        "metrics": episode.score.metrics,
    }
    outcome = None if episode.outcome is Outcome.SCORED else episode.outcome.value
    optional: dict[str, Any] = {"turn_rewards": episode.turn_rewards, "earlier": episode.earlier, "outcome": outcome}
    optional |= {"reasons": episode.reasons}
    return row | {name: value for name, value in optional.items() if value}


def evaluate(
    environment: Environment,
    play: Play,
    tasks: list[Task],
    progress: Callable[[list[Episode], int], object] | None = None,
    chunk: int = CHUNK,
    limits: Limits = STRICT,
    watch: FailureWatch | None = None,
    is_training: bool = False,
    split: str = "dev",
    sets: Sequence[str] = (),
    measures: Sequence[Measure] = (),
) -> Evaluation:
    """One episode of each task, then the environment's own examination. Every rank passes the same tasks."""
    progress = progress or (lambda done, total: None)
    episodes: list[Episode] = []
    for start in range(0, len(tasks), chunk):
        progress(episodes, len(tasks))
        some = tasks[start : start + chunk]
        episodes += play(
            [Episode(task, derive("evaluation", task["id"]), is_in_set=True, split=split) for task in some]
        )
    if any(episode.awaits_score for episode in episodes):
        with failing_together():
            if own_rank() == 0:
                for own in split_by_set(episodes, sets):
                    scoring.score(environment, groups_of(own), limits, whole_set=True)
        episodes = from_all_ranks(episodes if own_rank() == 0 else None)[0]
    progress(episodes, len(tasks))
    (watch or FailureWatch()).check_set(episodes, limits.max_failed_share, is_training)
    result = evaluation_of(episodes, environment.objective, sets, measures)
    for row, episode in zip(result.files[PREDICTIONS], episodes, strict=True):
        row |= expected_of(environment, episode)
    if over := sum(episode.out_of_room and not episode.num_tokens for episode in episodes):
        problem = f"{over} of {len(tasks)} prompts leave no room for a reply"
        require(over < len(tasks), f"{problem}. Raise --model.max_episode_tokens.")
        log.warning(f"{problem}, and count as unanswered. See --model.max_episode_tokens.")
        result.metrics["over_limit"] = over
    more, files = environment.examine(partial(_all_or_none, play))
    tallies = {name: tally for name, tally in result.tallies.items() if name not in more}
    return replace(result, metrics=result.metrics | more, files=result.files | files, tallies=tallies)


def evaluation_of(
    episodes: list[Episode], objective: str, sets: Sequence[str] = (), measures: Sequence[Measure] = ()
) -> Evaluation:
    """Scores over all tasks: an episode that has none counts as not solved."""
    tallies = outcomes.complete(episodes, objective)
    metrics = by_set(summarize, episodes, sets)
    metrics |= {name: count for name, count in outcomes.counts(episodes).items() if count}
    degenerate = degenerate_replies(episodes) if has_long_reply(episodes) else {}
    metrics |= {name: len(replies) / len(episodes) for name, replies in degenerate.items()}
    for measure in measures:
        own = by_set(measure, episodes, sets)
        taken = min(own.keys() & metrics.keys(), default="")
        require(not taken, f"There is a metric {taken} already. Give the one in --eval.metrics another `name`.")
        metrics |= own
    failed = [{"id": each.task["id"], "outcome": each.outcome, "error": each.error} for each in episodes if each.error]
    files = {PREDICTIONS: list(map(prediction, episodes))} | ({FAILED: failed} if failed else {})
    return Evaluation(metrics, files, tallies, degenerate)


def _all_or_none(play: Play, episodes: list[Episode]) -> list[Episode]:
    """An examination counts on every episode, so those that fail get one more try."""
    fresh = [replace(episode, turns=list(episode.turns)) for episode in episodes]
    played = play(episodes)
    if places := [place for place, episode in enumerate(played) if episode.error]:
        for place, episode in zip(places, play([fresh[place] for place in places]), strict=True):
            if episode.error:
                raise RunStopped(episode.error)
            played[place] = episode
    return played
