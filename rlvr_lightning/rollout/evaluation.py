"""Scoring any player on a set of tasks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from rlvr_lightning.environments import Environment, Episode, Task
from rlvr_lightning.environments.base import Play
from rlvr_lightning.errors import RunStopped, log, require
from rlvr_lightning.files import write_json, write_jsonl
from rlvr_lightning.rollout.limits import FailureWatch
from rlvr_lightning.rollout.metrics import pass_at_k, summarize
from rlvr_lightning.seeds import derive

CHUNK = 128  # episodes between reports of progress


@dataclass
class Evaluation:
    """A player's scores, and the rows to save beside them, by file name."""

    metrics: dict[str, float]
    files: dict[str, list[dict[str, Any]]]

    def write(self, folder: Path) -> None:
        for name, rows in self.files.items():
            write_jsonl(folder / name, rows)
        write_json(folder / "metrics.json", self.metrics)  # last, so that it marks a whole evaluation


def prediction(episode: Episode) -> dict[str, Any]:
    """An episode as a row of predictions.jsonl."""
    return {
        "id": episode.task["id"],
        "messages": episode.messages,
        "completion": episode.replies[-1],
        "num_turns": len(episode.turns),
        "num_tokens": episode.num_tokens,
        "cut_off": episode.cut_off,
        "reward": episode.score.reward,
        "metrics": episode.score.metrics,
    } | ({"turn_rewards": episode.turn_rewards} if episode.turn_rewards else {})


def evaluate(
    environment: Environment,
    play: Play,
    tasks: list[Task],
    progress: Callable[[list[Episode], int], object] | None = None,
    chunk: int = CHUNK,
    max_failed_share: float = 0.0,
    watch: FailureWatch | None = None,
) -> Evaluation:
    """One episode of each task, then the environment's own examination. Failed episodes are only counted."""
    progress = progress or (lambda done, total: None)
    episodes: list[Episode] = []
    for start in range(0, len(tasks), chunk):
        progress(episodes, len(tasks))
        episodes += play([Episode(task, derive("evaluation", task["id"])) for task in tasks[start : start + chunk]])
    progress(episodes, len(tasks))
    (watch or FailureWatch()).check_set(episodes, max_failed_share)
    failed = [{"id": each.task["id"], "error": each.error} for each in episodes if each.error]
    episodes = [episode for episode in episodes if not episode.error]
    metrics = summarize(episodes) | ({"failed": len(failed)} if failed else {})
    if over := sum(episode.out_of_room and not episode.num_tokens for episode in episodes):
        problem = f"{over} of {len(tasks)} prompts leave no room for a reply"
        require(over < len(tasks), f"{problem}. Raise --model.max_episode_tokens.")
        log.warning(f"{problem}, and count as unanswered. See --model.max_episode_tokens.")
        metrics["over_limit"] = over
    more, files = environment.examine(partial(_all_or_none, play))
    files = files | ({"failed.jsonl": failed} if failed else {})
    return Evaluation(metrics | more, {"predictions.jsonl": list(map(prediction, episodes)), **files})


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


def sample_pass_at_k(play: Play, tasks: list[Task], samples: int) -> dict[str, float]:
    """pass@k, from so many episodes of each task."""
    episodes = play([Episode(task, derive("pass", task["id"], sample)) for task in tasks for sample in range(samples)])
    groups = [episodes[start : start + samples] for start in range(0, len(episodes), samples)]
    whole = [group for group in groups if not any(episode.error for episode in group)]
    return pass_at_k(whole) if whole else {}
