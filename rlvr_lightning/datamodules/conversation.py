"""Written conversations, for SFT."""

import json
from collections.abc import Hashable
from typing import Any

from rlvr_lightning.arguments import inherited
from rlvr_lightning.datamodules.base import EnvironmentDataModule
from rlvr_lightning.environments import Environment, Message, Task
from rlvr_lightning.errors import require

ROLES = ("system", "user", "assistant")


class Imitation(Environment):
    """A conversation is a task: write its last reply, word for word."""

    def parse_task(self, row: dict[str, Any]) -> Task:
        messages = json.loads(row["messages"]) if isinstance(row["messages"], str) else row["messages"]
        require(isinstance(messages, list), "`messages` must be a list of {role, content} objects.")
        messages = [_message(message) for message in messages]
        while messages and messages[-1]["role"] != "assistant":
            messages.pop()
        require(messages, "the conversation has no reply. Add an assistant message, or remove the row.")
        require(messages[0]["role"] != "assistant", "the conversation opens with a reply. Put a user message first.")
        return {"messages": messages}

    def identity(self, task: Task) -> Hashable:
        return json.dumps(self.start(task))

    def start(self, task: Task) -> list[Message]:
        return task["messages"][:-1]

    def score(self, task: Task, replies: list[str]) -> float:
        return float(replies[-1].strip() == task["messages"][-1]["content"].strip())


def _message(message: Any) -> Message:
    require(isinstance(message, dict), "each message must be a {role, content} object.")
    role = str(message["role"]).strip().lower()
    content = message["content"]
    require(role in ROLES, f"unknown role {message['role']!r}. Use {', '.join(ROLES)}.")
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        content = "".join(part["text"] for part in content)
    require(isinstance(content, str), f"a {role} message's content is not text. Give it as a string.")
    return {"role": role, "content": content}


class ConversationDataModule(EnvironmentDataModule):
    """Trains on the `messages` rows of `train_file`, `tasks_per_step` at a time.

    Args:
        environment: Where the model is evaluated; `dev_file` and `test_file` then hold its tasks. Without one they hold
            conversations (by default a tenth of the training file), scored by an exact match of the last reply.
    """

    def __init__(
        self,
        environment: Environment | None = None,
        tasks_per_step: int = 32,
        *,  # those of EnvironmentDataModule
        train_file: str | None = None,
        dev_file: str | None = None,
        test_file: str | None = None,
        dev_size: int | None = None,
        seed: int | None = None,
        dev_seed: int = 0,
    ) -> None:
        environment = environment or Imitation()
        super().__init__(**inherited(EnvironmentDataModule, locals()))

    def load_train(self) -> list[Task]:
        require(self.train_file, "SFT needs conversations. Set --data.train_file.")
        return self._parse(str(self.train_file), Imitation())

    def identity(self, task: Task) -> Hashable:
        if isinstance(self.environment, Imitation):
            return self.environment.identity(task)
        # A conversation and an environment's task are the same problem if they ask the same question.
        if "messages" not in task and self.environment.identity(task) is None:
            return None
        messages = task.get("messages") or self.environment.start(task)
        return next((message["content"] for message in messages if message["role"] == "user"), None)
