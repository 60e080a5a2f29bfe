"""Written conversations, for SFT."""

import json
from collections.abc import Hashable, Sequence
from typing import Any

from rlvr_lightning.datamodules.base import EnvironmentDataModule
from rlvr_lightning.datamodules.layouts import SYSTEM, conversation_of
from rlvr_lightning.datamodules.reading import read_rows
from rlvr_lightning.environments import Environment, Episode, Message, Score, Task, Turn
from rlvr_lightning.environments.base import as_score
from rlvr_lightning.environments.media import refuse_media_columns
from rlvr_lightning.environments.rewards.answers import without_reasoning
from rlvr_lightning.errors import require


class Imitation(Environment):
    """A conversation is a task: write its last reply, word for word."""

    def parse_task(self, row: dict[str, Any]) -> Task:
        refuse_media_columns(row)
        return {"messages": conversation_of(row)}

    def identity(self, task: Task) -> Hashable:
        return json.dumps(self.start(task))

    def start(self, task: Task) -> list[Message]:
        return task["messages"][:-1]

    def score(self, task: Task, replies: list[str]) -> Score:
        return self.score_all([Episode(task, turns=[Turn([], replies[-1])])])[0]

    def score_all(self, episodes: Sequence[Episode]) -> list[Score]:
        return [as_score(_is_same(each.turns[-1].reply, each.task["messages"][-1])) for each in episodes]


def _is_same(reply: Message, written: Message) -> bool:
    """Reasoning counts only where it was written as a part of the content."""
    content = reply["content"] if "</think>" in written["content"] else without_reasoning(reply["content"])
    calls, written_calls = ([call["function"] for call in each.get("tool_calls", ())] for each in (reply, written))
    return content.strip() == written["content"].strip() and calls == written_calls


class ConversationDataModule(EnvironmentDataModule):
    """Trains on the conversations of `train_file`, `tasks_per_step` at a time.

    Args:
        environment: Where the model is evaluated; `dev_file` and `test_file` then hold its tasks. Without one they hold
            conversations (by default a tenth of the training file), scored by an exact match of the last reply.
    """

    def __init__(self, environment: Environment | None = None, tasks_per_step: int = 32, **kwargs: Any) -> None:
        environment = environment or Imitation()
        super().__init__(environment, tasks_per_step, **kwargs)

    def load_train(self) -> list[Task]:
        require(self.train_file, "SFT needs conversations. Set --data.train_file.")
        return self._parse(str(self.train_file), Imitation())

    def reads_more_than_before(self) -> bool:
        files = (
            [self.train_file, self.dev_file, self.test_file]
            if isinstance(self.environment, Imitation)
            else [self.train_file]
        )
        rows = (row for file in files if file for _, row in read_rows(file))
        return any(
            any(name in row for name in (*SYSTEM, "tools")) or any(len(each) > 2 for each in conversation_of(row))
            for row in rows
        )

    def identity(self, task: Task) -> Hashable:
        if isinstance(self.environment, Imitation):
            return self.environment.identity(task)
        # A conversation and an environment's task are the same problem if they ask the same question.
        if "messages" not in task:
            has_no_start = type(self.environment.part_for(task)).start is Environment.start  # its worlds have one
            if has_no_start or self.environment.identity(task) is None:
                return None
        messages = task.get("messages") or self.environment.start(task)
        return next((message["content"] for message in messages if message["role"] == "user"), None)
