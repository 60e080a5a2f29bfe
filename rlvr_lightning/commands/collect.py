"""rlvr-lightning collect"""

import math
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser

from rlvr_lightning.datamodules import ConversationDataModule
from rlvr_lightning.datamodules.conversation import Imitation
from rlvr_lightning.errors import require
from rlvr_lightning.files import json_line
from rlvr_lightning.rollout.collect import Filter, collect
from rlvr_lightning.runs.scores import print_scores
from rlvr_lightning.seeds import derive
from rlvr_lightning.workflows.players import (
    add_player_arguments,
    open_player,
    other_player,
    player_name,
    progress_lines,
)
from rlvr_lightning.workflows.settings import Settings

GENERATED_COUNT = 200
MAX_COUNT = 1_000_000
PACE = ("api_key_env", "concurrency", "retries", "timeout")  # an endpoint's settings that do not shape its replies


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--output", type=str, required=True, help="The JSONL file of conversations.")
    parser.add_argument(
        "--count", type=int | None, help="Episodes to play. By default one for each training task of a file, or 200."
    )
    parser.add_argument(
        "--filters", type=str, nargs="*", default=[], help="Conditions that a kept episode meets, such as 'reward>=1'."
    )
    parser.add_argument("--temperature", type=float, default=1.0, help="Of a local model's sampling. 0 is greedy.")
    add_player_arguments(parser)


def check(settings: Settings) -> None:
    """All that can be checked without reading tasks or loading a model."""
    config = settings.config
    data = settings.data
    for text in config.filters:
        Filter(text)
    require(config.count is None or 1 <= config.count <= MAX_COUNT, f"--count must be from 1 to {MAX_COUNT:,}.")
    require(0 <= config.temperature < math.inf, "--temperature must be 0 or more.")
    require(
        not isinstance(data, ConversationDataModule) or isinstance(data.environment, Imitation),
        "These training tasks are conversations. Set --data to the environment's own DataModule.",
    )
    if player_name(settings) == "model":
        settings.build("model")
    else:
        other_player(settings)


def main(argv: list[str]) -> None:
    settings = Settings("collect", argv, add_arguments)
    check(settings)
    config = settings.config
    data = settings.data
    identity = _identity(settings)
    tasks = data.train_pool
    if tasks is None:
        tasks = list(islice(chain.from_iterable(map(data.train_tasks, count())), config.count or GENERATED_COUNT))
        identity["the tasks"] = derive(json_line(data.train_tasks(0)))  # a higher count goes on with the same stream
    with open_player(settings, config.temperature) as player:
        result = collect(
            data.environment,
            player,
            tasks,
            config.output,
            settings=identity,
            count=config.count,
            filters=config.filters,
            seed=data.seed,
            progress=progress_lines(),
        )
    print_scores({player_name(settings): result.metrics})
    print(f"\nKept {result.kept} of {result.episodes} episodes. Wrote {result.rows} conversations to {config.output}")


def _identity(settings: Settings) -> dict[str, Any]:
    """Whatever shapes the replies and their rewards. Files count by their tasks, so that they may move."""
    name = player_name(settings)
    config = settings.config
    data = settings.resolved["data"]
    identity = {"player": name, "data": data["class_path"]}
    identity |= {f"data.{key}": value for key, value in data.get("init_args", {}).items() if not key.endswith("_file")}
    if name == "endpoint":
        identity |= {f"endpoint.{key}": value for key, value in config.endpoint.items() if key not in PACE}
    if name == "model":
        model = settings.resolved["model"]["init_args"]
        checkpoint = settings.checkpoint
        keys = "model_name_or_path", "adapter", "quantization", "max_new_tokens", "max_episode_tokens"
        identity |= {f"model.{key}": model.get(key) for key in keys} | {"temperature": config.temperature}
        identity["ckpt_path"] = checkpoint and [Path(str(settings.ckpt_path)).resolve(), checkpoint["global_step"]]
    return identity
