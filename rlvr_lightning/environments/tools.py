"""Tasks in which the model may call Python functions."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from rlvr_lightning.environments.base import Environment, Feedback, Message, Task, Workload, World
from rlvr_lightning.environments.hosting import Functions, cut
from rlvr_lightning.errors import printable, require
from rlvr_lightning.execution.failures import Died, Failure, Lost, Overtime
from rlvr_lightning.execution.lanes import current_clock
from rlvr_lightning.execution.user_code import Named
from rlvr_lightning.execution.workers.pool import Home
from rlvr_lightning.execution.workers.runner import Runner
from rlvr_lightning.privacy.keys import masked

MAX_TURNS = 8
MAX_OUTPUT = 4000  # characters


class Toolbox:
    """A runner's tools, with the schemas that transformers reads from their signatures and docstrings."""

    def __init__(self, runner: Runner, max_output: int = MAX_OUTPUT) -> None:
        require(max_output >= 1, "The limit on a tool's output must be at least 1 character.")
        self.runner = runner
        self.max_output = max_output
        runner.ask("check_schemas")
        self.schemas = runner.ask("schemas")


def tool_message(call: Mapping[str, Any], text: str) -> Message:
    message = {"role": "tool", "name": call["function"]["name"], "content": text.encode(errors="replace").decode()}
    return message | ({"tool_call_id": call["id"]} if "id" in call else {})


class ToolWorld(World):
    """Runs each reply's calls, in order. A reply with none goes to the environment's `respond`."""

    is_scored_by_environment = True
    key: int | None = None  # of the episode's own object, if it has one
    home: Home | None = None

    def __init__(self, environment: Environment, task: Task, toolbox: Toolbox) -> None:
        self.environment = environment
        self.task = task
        self.toolbox = toolbox
        self.tools = toolbox.schemas
        self.replies: list[str] = []
        self.workload = Workload()

    def start(self) -> list[Message]:
        return self.environment.start(self.task)

    def act(self, reply: Message) -> Feedback:
        self.replies = [*self.replies, reply["content"]]
        messages = [tool_message(call, self._answer(call)) for call in reply.get("tool_calls", ())]
        if not messages and (text := self.environment.respond(self.task, self.replies)) is not None:
            messages = [{"role": "user", "content": text}]
        metrics: dict[str, float] = {"tool_calls": self.workload.tool_calls, "tool_errors": self.workload.tool_errors}
        return Feedback(messages, done=not messages, metrics=metrics)

    def _answer(self, call: Mapping[str, Any]) -> str:
        """An exception goes back to the model. A tool that hangs, or ends its process, costs the episode."""
        name = call["function"]["name"]
        names = [schema["function"]["name"] for schema in self.tools]
        self.workload.tool_calls += 1
        if "error" in call:
            return self._error(f"the call is malformed: {call['error']}")
        if name not in names:
            return self._error(f"there is no tool {name!r}. The tools are: {', '.join(names)}.")
        arguments = name, call["function"]["arguments"], self.toolbox.max_output, self.key
        try:
            text, seconds = self.toolbox.runner.call(
                "tool", *arguments, seconds=current_clock().seconds, home=self.home
            )
        except (Overtime, Died, Lost) as failure:
            raise type(failure)(f"called the tool {name}, which {failure}") from None
        except Failure as failure:
            return self._error(masked(failure.text or str(failure)), masked(failure.details))
        self.workload.plain_seconds += seconds
        return text

    def _error(self, text: str, details: str = "") -> str:
        text = cut(f"Error: {text}", self.toolbox.max_output)
        self.workload.tool_errors += 1
        self.workload.first_tool_error = self.workload.first_tool_error or printable(details or text)
        return text


class ToolEnvironment(Environment):
    """An environment with tools. Write `make_task`, `start` and `score`; `replies[-1]` is the final answer.

    An episode ends with the first reply that calls nothing. Each argument may be a class attribute instead.

    Args:
        tools: Functions, each with type hints and a docstring. In a config, `file.py:function` or an import path.
        max_turns: The most replies of an episode, 8 by default.
        max_output: Characters of a tool's output that the model sees, 4,000 by default.
    """

    tools: Sequence[Any] = ()
    max_turns = MAX_TURNS
    max_output = MAX_OUTPUT

    def __init__(
        self, tools: list[Named] | None = None, max_turns: int | None = None, max_output: int | None = None
    ) -> None:
        self.tools = self.tools if tools is None else tools
        self.max_turns = self.max_turns if max_turns is None else max_turns
        self.max_output = self.max_output if max_output is None else max_output
        require(self.max_turns >= 1, "max_turns must be at least 1.")
        self.toolbox = Toolbox(Functions(tools=self.tools).runner(), self.max_output)

    @cached_property
    def toolbox(self) -> Toolbox:
        """For a subclass whose `__init__` does not call ours."""
        return Toolbox(Functions(tools=self.tools).runner(), self.max_output)

    def _runners(self) -> list[Runner]:
        return [self.toolbox.runner] if self.toolbox.schemas else []

    def _reward_parts(self) -> list[Any]:
        return [self, self.toolbox.runner.ask("digest")]

    def open(self, task: Task) -> World:
        return ToolWorld(self, task, self.toolbox)
