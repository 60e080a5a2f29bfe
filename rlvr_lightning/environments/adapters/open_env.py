"""Environments behind an OpenEnv server."""

import json
import random
from typing import Any

import httpx

from rlvr_lightning.environments.base import WORLD_TURNS, Environment, Feedback, Message, Task, World
from rlvr_lightning.environments.hosting import cut
from rlvr_lightning.environments.media import refuse_media
from rlvr_lightning.environments.tools import MAX_OUTPUT, tool_message
from rlvr_lightning.errors import UserError, brief, import_extra

ACT = "act"


class OpenEnv(Environment):
    """Each episode is a session of a running server. Keep `--data.concurrency` within its `max_concurrent_envs`.

    Where an action is one text, that is the reply. An MCP environment's tools are the model's tools. Any other
    action is the tool `act`. A task's fields, by default only a `seed`, go to `reset`.

    Args:
        base_url: The server, such as http://127.0.0.1:8000.
        system_prompt: The instructions, which most of these environments do not give themselves.
        max_turns: The most replies of an episode.
    """

    objective = "reward"

    def __init__(self, base_url: str, system_prompt: str | None = None, max_turns: int = WORLD_TURNS) -> None:
        import_extra("openenv.core.generic_client", "openenv")
        self.base_url = base_url.rstrip("/")
        self.system_prompt = system_prompt
        self.max_turns = max_turns
        try:
            response = httpx.get(f"{self.base_url}/schema", timeout=30)
            self.action = response.raise_for_status().json()["action"]
        except Exception as error:
            raise UserError(f"There is no OpenEnv server at {base_url}: {brief(error)}. Start it first.") from error
        self.action["properties"].pop("metadata", None)

    def make_task(self, rng: random.Random) -> Task:
        return {"seed": rng.randrange(2**31)}

    def open(self, task: Task) -> World:
        return Session(self, task)


class Session(World):
    def __init__(self, server: OpenEnv, task: Task) -> None:
        self.server = server
        self.task = task
        self.client = import_extra("openenv.core.generic_client", "openenv").GenericEnvClient(server.base_url)
        fields = server.action["properties"]
        self.is_mcp = "tool_name" in fields
        needed = server.action.get("required") or list(fields)
        self.text_field = needed[0] if len(needed) == 1 and fields[needed[0]].get("type") == "string" else None

    async def start(self) -> list[Message]:  # type: ignore[override]
        await self.client.connect()
        result = await self.client.reset(**{name: value for name, value in self.task.items() if name != "id"})
        if self.is_mcp:
            listed = (await self.client.step({"type": "list_tools"})).observation["tools"]
            self.tools = [
                {"name": t["name"], "description": t["description"], "parameters": t["input_schema"]} for t in listed
            ]
        elif self.text_field is None:
            self.tools = [{"name": ACT, "description": "Take an action.", "parameters": self.server.action}]
        system = [{"role": "system", "content": self.server.system_prompt}] if self.server.system_prompt else []
        return [*system, {"role": "user", "content": _text(result.observation)}]

    async def act(self, reply: Message) -> Feedback:  # type: ignore[override]
        if not self.tools:
            result = await self.client.step({self.text_field: reply["content"]})
            return Feedback([{"role": "user", "content": _text(result.observation)}], result.reward or 0, result.done)
        messages = []
        reward = 0.0
        for call in reply.get("tool_calls", ()):
            text, earned, done = await self._step(call)
            messages.append(tool_message(call, cut(text, MAX_OUTPUT)))
            reward += earned
            if done:
                return Feedback(messages, reward, done=True)
        return Feedback(messages, reward, done=not messages)

    async def _step(self, call: dict[str, Any]) -> tuple[str, float, bool]:
        name = call["function"]["name"]
        action = call["function"]["arguments"]
        if name not in [tool["name"] for tool in self.tools]:
            return f"Error: {call.get('error') or f'there is no tool {name!r}.'}", 0.0, False
        try:
            result = await self.client.step(
                {"type": "call_tool", "tool_name": name, "arguments": action} if self.is_mcp else action
            )
        except RuntimeError as error:
            if "VALIDATION_ERROR" not in str(error):
                raise
            return f"Error: the arguments do not fit {name}.", 0.0, False
        return _text(result.observation), result.reward or 0.0, result.done

    async def close(self) -> None:  # type: ignore[override]
        await self.client.close()


def _text(observation: dict[str, Any]) -> str:
    refuse_media(observation, "An observation")
    fields = {name: value for name, value in observation.items() if value not in (None, "", {})}
    if len(fields) > 1:
        fields.pop("metadata", None)
    [only] = fields.values() if len(fields) == 1 else [fields]
    return only if isinstance(only, str) else json.dumps(only, ensure_ascii=False)
