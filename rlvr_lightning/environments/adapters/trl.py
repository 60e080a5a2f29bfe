"""TRL's `environment_factory`: an object for each episode, whose public methods are the tools."""

import inspect
import random
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from rlvr_lightning.environments.background import resolved
from rlvr_lightning.environments.base import Episode, Message, Score, Task, World
from rlvr_lightning.environments.cells import find_column
from rlvr_lightning.environments.prompt import ToolPrompts
from rlvr_lightning.environments.tools import Toolbox, ToolWorld
from rlvr_lightning.environments.user_code import UserCode, cause_of
from rlvr_lightning.errors import UserError, require

NOT_TOOLS = ("reset", "get_reward", "close")


class FactoryPrompts(ToolPrompts):
    """Rewards get `environments`, so each episode is scored by itself, in this process, before its object is closed."""

    also_given = ("environments",)

    def __init__(self, factory: Any, rewards: Sequence[Any], **settings: Any) -> None:
        code = UserCode()
        given = factory if isinstance(factory, Mapping) else {None: factory}
        self.factories = {name: code.load(each, "environment factory") for name, each in given.items()}
        own_rewards = {}
        for each in self.factories.values():
            kind = _tried(each)
            if hasattr(kind, "get_reward"):
                own_rewards[kind] = {"function": _reward_of(kind), "name": kind.__name__}
        settings |= {"conversational": True, "time_limit": None}
        super().__init__(rewards=[*rewards, *own_rewards.values()], code=code, **settings)

    def make_task(self, rng: random.Random) -> Task:
        """With no rows, `reset` gives the whole prompt."""
        name = rng.choice(list(self.factories))
        return {"prompt": [{"role": "user", "content": ""}], "columns": {"environment": name} if name else {}}

    def unscored_task(self, row: dict[str, Any]) -> Task:
        if None not in self.factories:
            names = ", ".join(map(str, self.factories))
            require(row.get("environment") in self.factories, f"the row's `environment` must be one of: {names}.")
        return super().unscored_task(row)

    def prompt_of(self, row: dict[str, Any]) -> str | list[Message]:
        return super().prompt_of(row) if find_column(row, *self.prompt_columns) else ""

    def identity(self, task: Task) -> Hashable:
        """Rows often share a prompt, and differ in what `reset` gets."""
        columns = sorted(item for item in task["columns"].items() if item[0] not in ("id", "environment"))
        return (super().identity(task), repr(columns)) if columns or super().identity(task) else None

    def open(self, task: Task) -> World:
        return FactoryWorld(self, task)


class FactoryWorld(ToolWorld):
    is_scored_by_environment = False
    environment: FactoryPrompts

    def __init__(self, prompts: FactoryPrompts, task: Task) -> None:
        self.row = {"prompt": task["prompt"], **task["columns"]}
        self.instance = prompts.factories[None if None in prompts.factories else self.row.pop("environment")]()
        super().__init__(prompts, task, Toolbox([*prompts.toolbox.functions.values(), *_tools_of(self.instance)]))

    def start(self) -> list[Message]:
        *earlier, last = super().start()
        observation = resolved(self.instance.reset(**self.row))
        return [*earlier, {**last, "content": last["content"] + (observation or "")}]

    def score(self, episode: Episode) -> Score:
        prompts = self.environment
        sample = prompts.sample_of(episode)
        sample = sample._replace(row={**sample.row, "environments": self.instance})
        return prompts.score_samples([episode], [sample], prompts.worker)[0]

    def close(self) -> None:
        _close(self.instance)


def _tools_of(instance: object) -> list[Callable[..., Any]]:
    functions = inspect.getmembers_static(instance, inspect.isfunction)  # static, so that no property is run
    methods = [getattr(instance, name) for name, _ in functions if name[0] != "_" and name not in NOT_TOOLS]
    return list(filter(inspect.ismethod, methods))


def _close(instance: Any) -> None:
    if hasattr(instance, "close"):
        resolved(instance.close())


def _tried(factory: Callable[[], Any]) -> type:
    """The class of what a factory makes. A fault in it shows now, before the model loads."""
    try:
        instance = factory()
        try:
            require(hasattr(instance, "reset"), "it has no reset(**row) method")
            Toolbox(_tools_of(instance))
        finally:
            _close(instance)
    except Exception as error:
        raise UserError(f"Cannot use the environment factory: {cause_of(error)}.") from error
    return type(instance)


def _reward_of(kind: Any) -> Callable[..., list[float | None]]:
    def reward(environments: list[Any], **_: Any) -> list[float | None]:
        return [resolved(each.get_reward()) if type(each) is kind else None for each in environments]

    return reward
