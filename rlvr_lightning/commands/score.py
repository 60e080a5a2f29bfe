"""rlvr-lightning score"""

import json
from typing import Any, Literal

from jsonargparse import ArgumentParser

from rlvr_lightning.commands.validate import prepare_data
from rlvr_lightning.datamodules.reading import read_rows
from rlvr_lightning.environments import Episode, Turn
from rlvr_lightning.environments.cells import row_id
from rlvr_lightning.errors import UserError, log, require
from rlvr_lightning.rollout import loop
from rlvr_lightning.rollout.metrics import summarize
from rlvr_lightning.runs.scores import print_scores
from rlvr_lightning.workflows.settings import Settings


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("predictions", type=str, help="Rows of id, completion (or messages) and num_tokens.")
    parser.add_argument(
        "--split",
        type=Literal["dev", "test"] | None,
        help="The tasks to score on. By default dev, or test if the first id is found only there.",
    )
    parser.add_argument("--json", action="store_true", help="Print the metrics as one JSON object.")


def main(argv: list[str]) -> None:
    settings = Settings("score", argv, add_arguments)
    rows = list(read_rows(settings.config.predictions))
    prepare_data(settings)
    data = settings.data
    split = settings.config.split
    first = row_id(rows[0][1])
    if split is None and all(task["id"] != first for task in data.dev_tasks):
        split = "test" if any(task["id"] == first for task in data.test_tasks) else "dev"
    split = split or "dev"
    data.setup(split)
    episodes = {task["id"]: Episode(task) for task in (data.test_tasks if split == "test" else data.dev_tasks)}
    for where, row in rows:
        require("id" in row, f"{where}: the row has no id. Add that of its task.")
        name = row_id(row)
        require(
            name in episodes,
            f"{where}: no {split} task has the id {name!r}. Set --data.{split}_file to the file that was answered, "
            "and --data.dev_size null.",
        )
        require(not episodes[name].turns, f"{where}: the id {name!r} is repeated. Keep one prediction for each task.")
        episodes[name].turns = _turns(where, row, data.environment.max_turns > 1)
    missing = [episode for episode in episodes.values() if not episode.turns]
    if missing:
        example = missing[0].task["id"]
        log.warning(f"{len(missing)} of {len(episodes)} tasks have no prediction and count as wrong, like {example}.")
    for episode in episodes.values():
        episode.turns = episode.turns or [Turn([], "")]
        loop.begin(data.environment, episode)
    loop.score(data.environment, list(episodes.values()))
    metrics = summarize(list(episodes.values())) | {"missing": len(missing)}
    if settings.config.json:
        print(json.dumps(metrics))
    else:
        print_scores({split: metrics})


def _turns(where: str, row: dict[str, Any], several: bool) -> list[Turn]:
    try:
        if (several or "completion" not in row) and "messages" in row:
            replies = [message["content"] for message in row["messages"] if message["role"] == "assistant"]
            replies = replies if several else replies[-1:]
        else:
            replies = [row["completion"] or ""]
        count = float(row.get("num_tokens") or 0)
        if not replies or not all(isinstance(reply, str) for reply in replies) or count < 0 or not count.is_integer():
            raise ValueError
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{where}: a prediction needs text in `completion`; `num_tokens` is a whole number.") from error
    turns = [Turn([], reply) for reply in replies[:-1]]
    return [*turns, Turn([], replies[-1], int(count), cut_off=row.get("cut_off") in (True, "true", "True", "TRUE"))]
