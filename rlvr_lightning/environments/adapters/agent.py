"""An agent that talks to an OpenAI-compatible address, trained as it is."""

import asyncio
import inspect
import os
import secrets
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from numbers import Real

from rlvr_lightning.environments.adapters.relay import RelayWorld
from rlvr_lightning.environments.base import WORLD_TURNS, Environment, Score, Task, World, as_score
from rlvr_lightning.errors import require
from rlvr_lightning.execution.user_code import Named, UserCode


class Agent(Environment):
    """Runs `agent(task, base_url, api_key)` for each episode, and trains on the replies that it asked for.

    Tasks come from `--data.train_file`, or from a subclass's `make_task`.

    Args:
        agent: A plain or async function; in a config, `file.py:function`. It returns the reward or a `Score`, unless
            a subclass has `score(task, replies)`.
        max_turns: The most requests of an episode.
    """

    def __init__(self, agent: Named, max_turns: int = WORLD_TURNS) -> None:
        require(max_turns >= 1, "max_turns must be at least 1.")
        self.agent = UserCode().load(agent, "agent")
        self.max_turns = max_turns

    def open(self, task: Task) -> World:
        return AgentWorld(self, task)


class AgentWorld(RelayWorld):
    def __init__(self, environment: Agent, task: Task) -> None:
        super().__init__()
        self.agent = environment.agent
        self.task = deepcopy(task)  # a group's episodes share theirs
        self.is_scored_by_environment = type(environment).score is not Environment.score

    async def program(self) -> Score | None:
        from rlvr_lightning.environments.adapters.gateway import gateway  # other runs skip aiohttp's slow import

        server = gateway(os.getpid())
        key = secrets.token_urlsafe()
        server.worlds[key] = self
        own_thread = ThreadPoolExecutor(1)
        try:
            if inspect.iscoroutinefunction(self.agent):
                result = self.agent(self.task, server.url, key)
            else:
                result = await asyncio.wrap_future(own_thread.submit(self.agent, self.task, server.url, key))
            result = await result if inspect.isawaitable(result) else result
        finally:
            del server.worlds[key]
            own_thread.shutdown(wait=False)
        if self.is_scored_by_environment:
            return Score(0.0)
        require(isinstance(result, Score | Real | None), "the agent must return its reward, as a number or a Score.")
        return None if result is None else as_score(result)
