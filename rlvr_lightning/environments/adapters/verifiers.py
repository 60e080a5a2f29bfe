"""Environments written for Prime Intellect's `verifiers`, version 0.3."""

import inspect
import random
import re
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

from rlvr_lightning.environments.adapters.relay import NoMoreTurns, RelayWorld
from rlvr_lightning.environments.base import WORLD_TURNS, Environment, Message, Score, Task, World
from rlvr_lightning.environments.bookkeeping import bookkeeping_columns, key_of
from rlvr_lightning.errors import UserError, import_extra, require
from rlvr_lightning.execution.user_code import Named, UserCode, cause_of
from rlvr_lightning.privacy.keys import remember_keys
from rlvr_lightning.seeds import seeded

_rubric_errors: ContextVar[list[Exception]] = ContextVar("rubric_errors")  # of one episode


class Verifiers(Environment):
    """Its own loop, tools and rubric play and score each episode. Its evaluation set, or else a tenth, is the dev set.

    Args:
        name: An installed environment's id, or `file.py:load_environment`. In Python, the environment itself.
        args: For its `load_environment`.
        max_turns: The most replies of an episode, whatever its own limit.
    """

    objective = "reward"

    def __init__(self, name: Named, args: dict | None = None, max_turns: int = WORLD_TURNS) -> None:
        library = import_extra("verifiers", "verifiers")
        given = name
        remember_keys(args)
        try:
            if isinstance(name, str) and ":" in name:
                given = UserCode().find(name)
                name = given(**args or {})
            self.inner = library.load_environment(name, **args or {}) if isinstance(name, str) else name
            train = list(self.inner.build_dataset() or ())
            dev = list(self.inner.build_eval_dataset() or ())
        except Exception as error:
            raise UserError(f"Cannot load the verifiers environment {name}: {cause_of(error)}.") from error
        require(
            not self.inner.requires_group_rollouts,
            "This environment's rubric scores a whole group at once. Only rewards of single episodes can be used.",
        )
        if not (train and dev):
            rows = seeded("verifiers").sample(train or dev, len(train or dev))
            require(len(rows) > 1, "This environment has too few rows to keep some for evaluation. Add more.")
            dev = rows[: max(1, len(rows) // 10)]
            train = rows[len(dev) :]
        self.rows = {"train": train, "dev": dev}
        self.max_turns = max_turns
        self._bookkeeping = bookkeeping_columns([train, dev]) | {"example_id"}
        self._settings = [given, args]
        _note_failures_in(self.inner.rubric)

    def make_tasks(self, rng: random.Random, count: int, split: str) -> list[Task]:
        rows = self.rows["train" if split == "train" else "dev"]
        return [{"row": row} for row in rng.sample(rows, min(count, len(rows)))]

    def parse_task(self, row: dict[str, Any]) -> Task:
        return {"row": {"example_id": 0, **row, "prompt": row["prompt"]}}

    def identity(self, task: Task) -> Hashable:
        return key_of(task["row"], self._bookkeeping)

    def _reward_parts(self) -> list[Any]:
        return [self._settings, self.max_turns, self.inner.rubric._get_reward_funcs()]

    def open(self, task: Task) -> World:
        return VerifiersWorld(self.inner, task["row"])


class VerifiersWorld(RelayWorld):
    def __init__(self, inner: Any, row: dict[str, Any]) -> None:
        super().__init__()
        self.inner = inner
        self.row = row

    async def program(self) -> Score:
        # The client is always ours. Left to itself, the library would call a cloud service.
        raised: list[Exception] = []
        _rubric_errors.set(raised)
        output = await self.inner.run_rollout(self.row, _client_class()(self), "policy", {})
        if raised:
            raise raised[0]
        # After a bad tool call the rubric has the last word, as it has in the library.
        if (error := output.get("error")) and not error["error"].startswith("Tool"):
            is_outage = re.search("Infra|Tunnel|Sandbox|Connect|RateLimit|InternalServer", error["error_chain_str"])
            raise (ConnectionError if is_outage else RuntimeError)(f"verifiers reports {error['error_chain_repr']}")
        return Score(output["reward"], {f"metric/{name}": value for name, value in (output["metrics"] or {}).items()})


def _note_failures_in(rubric: Any) -> None:
    """The library gives 0 for a reward function that raises, which may be the best reward of all."""

    def noting(function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        async def noted(**arguments: Any) -> float:
            try:
                result = function(**arguments)
                return float(await result if inspect.isawaitable(result) else result)
            except Exception as error:
                _rubric_errors.get().append(error)
                return 0.0

        return noted

    for part in getattr(rubric, "rubrics", ()):
        _note_failures_in(part)
    rubric.funcs = [noting(each) if weight else each for each, weight in zip(rubric.funcs, rubric.weights, strict=True)]


@cache
def _client_class() -> type:
    library = import_extra("verifiers", "verifiers")
    types = import_extra("verifiers.types", "verifiers")

    async def get_response(self: Any, prompt: Any, model: str, sampling_args: Any, tools: Any = None, **_: Any) -> Any:
        schemas = [tool.model_dump(exclude_none=True) for tool in tools or ()]
        try:
            reply = await self.client.ask([_plain(message) for message in prompt], schemas)
        except NoMoreTurns as error:
            raise library.OverlongPromptError from error  # it then scores what there is
        calls = [types.ToolCall(id=call["id"], **call["function"]) for call in reply.get("tool_calls", ())]
        message = types.ResponseMessage(
            content=reply["content"],
            reasoning_content=reply.get("reasoning_content"),
            tool_calls=calls or None,
            finish_reason="tool_calls" if calls else "stop",
            is_truncated=False,
        )
        return types.Response(id="0", created=0, model=model, message=message)

    # The abstract methods are the steps of the library's own get_response, which ours replaces.
    unused = dict.fromkeys(library.Client.__abstractmethods__)
    return type("InProcessClient", (library.Client,), unused | {"get_response": get_response})


def _plain(message: Any) -> Message:
    plain = message if isinstance(message, dict) else message.model_dump()
    return {**plain, "role": "user" if plain["role"] == "text" else plain["role"], "content": plain["content"] or ""}
