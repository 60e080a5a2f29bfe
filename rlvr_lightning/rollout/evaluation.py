"""Scoring any player on a set of tasks."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlvr_lightning.environments import Environment, Episode, Task
from rlvr_lightning.environments.base import Play
from rlvr_lightning.errors import log, require
from rlvr_lightning.files import write_json, write_jsonl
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
    }


def evaluate(
    environment: Environment,
    play: Play,
    tasks: list[Task],
    progress: Callable[[list[Episode], int], object] | None = None,
    chunk: int = CHUNK,
) -> Evaluation:
    """One episode of each task, then the environment's own examination."""
    progress = progress or (lambda done, total: None)
    episodes: list[Episode] = []
    for start in range(0, len(tasks), chunk):
        progress(episodes, len(tasks))
        episodes += play([Episode(task, derive("evaluation", task["id"])) for task in tasks[start : start + chunk]])
    progress(episodes, len(tasks))
    metrics = summarize(episodes)
    if over := sum(episode.out_of_room and not episode.num_tokens for episode in episodes):
        problem = f"{over} of {len(tasks)} prompts leave no room for a reply"
        require(over < len(tasks), f"{problem}. Raise --model.max_episode_tokens.")
        log.warning(f"{problem}, and count as unanswered. See --model.max_episode_tokens.")
        metrics["over_limit"] = over
    more, files = environment.examine(play)
    return Evaluation(metrics | more, {"predictions.jsonl": list(map(prediction, episodes)), **files})


def sample_pass_at_k(play: Play, tasks: list[Task], samples: int) -> dict[str, float]:
    """pass@k, from so many episodes of each task."""
    episodes = play([Episode(task, derive("pass", task["id"], sample)) for task in tasks for sample in range(samples)])
    return pass_at_k([episodes[start : start + samples] for start in range(0, len(episodes), samples)])
