"""Tasks in which the model may call Python functions."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from rlvr_lightning.environments.background import resolved
from rlvr_lightning.environments.base import Environment, Feedback, Message, Task, World
from rlvr_lightning.environments.sandbox import READY_MADE_TOOLS
from rlvr_lightning.environments.user_code import Named, UserCode
from rlvr_lightning.errors import UserError, brief, require

MAX_TURNS = 8
MAX_OUTPUT = 4000  # characters


class Toolbox:
    """Plain or async functions, with the schemas that transformers reads from their signatures and docstrings."""

    def __init__(self, entries: Sequence[Any], max_output: int = MAX_OUTPUT, code: UserCode | None = None) -> None:
        require(isinstance(entries, list | tuple), "Give the tools as a list, such as '[tools.py:add]'.")
        require(max_output >= 1, "The limit on a tool's output must be at least 1 character.")
        code = code or UserCode()
        functions = [_load(entry, code) for entry in entries]
        self.schemas = [_schema(function) for function in functions]
        names = [schema["function"]["name"] for schema in self.schemas]
        require(len(set(names)) == len(names), f"The tools' names repeat: {names}. Rename one.")
        self.functions = dict(zip(names, functions, strict=True))
        self.max_output = max_output

    def answer(self, call: Mapping[str, Any]) -> tuple[Message, bool]:
        """The tool message for one call, and whether it reports an error."""
        name = call["function"]["name"]
        failed = True
        if "error" in call:
            text = f"Error: the call is malformed: {call['error']}"
        elif name not in self.functions:
            text = f"Error: there is no tool {name!r}. The tools are: {', '.join(self.functions)}."
        else:
            try:
                text = str(resolved(self.functions[name](**call["function"]["arguments"])))
                failed = False
            except Exception as error:
                text = f"Error: {type(error).__name__}: {error}"
        return tool_message(call, text, self.max_output), failed


def tool_message(call: Mapping[str, Any], text: str, max_output: int = MAX_OUTPUT) -> Message:
    if len(text) > max_output:
        text = f"{text[:max_output]}\n[cut: {len(text) - max_output} more characters]"
    message = {"role": "tool", "name": call["function"]["name"], "content": text.encode(errors="replace").decode()}
    return message | ({"tool_call_id": call["id"]} if "id" in call else {})


def _load(entry: Any, code: UserCode) -> Callable[..., Any]:
    if isinstance(entry, str) and entry in READY_MADE_TOOLS:
        return READY_MADE_TOOLS[entry]()
    return code.load(entry, "tool")


def _schema(function: Callable[..., Any]) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    try:
        require(inspect.isroutine(function), "it is not a function")
        return get_json_schema(function)
    except Exception as error:
        raise UserError(
            f"Cannot describe the tool {getattr(function, '__name__', function)}: {brief(error)}. "
            "Give it type hints, and a docstring with an `Args:` line for each argument."
        ) from error


class ToolWorld(World):
    """Runs each reply's calls, in order. A reply with none goes to the environment's `respond`."""

    is_scored_by_environment = True

    def __init__(self, environment: Environment, task: Task, toolbox: Toolbox) -> None:
        self.environment = environment
        self.task = task
        self.toolbox = toolbox
        self.tools = toolbox.schemas
        self.replies: list[str] = []
        self.calls = 0
        self.errors = 0

    def start(self) -> list[Message]:
        return self.environment.start(self.task)

    def act(self, reply: Message) -> Feedback:
        self.replies = [*self.replies, reply["content"]]
        answers = [self.toolbox.answer(call) for call in reply.get("tool_calls", ())]
        self.calls += len(answers)
        self.errors += sum(failed for _, failed in answers)
        messages = [message for message, _ in answers]
        if not messages and (text := self.environment.respond(self.task, self.replies)) is not None:
            messages = [{"role": "user", "content": text}]
        return Feedback(messages, done=not messages, metrics={"tool_calls": self.calls, "tool_errors": self.errors})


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
        self.toolbox = Toolbox(self.tools, self.max_output)

    @cached_property
    def toolbox(self) -> Toolbox:
        """For a subclass whose `__init__` does not call ours."""
        return Toolbox(self.tools, self.max_output)

    def open(self, task: Task) -> World:
        return ToolWorld(self, task, self.toolbox)
