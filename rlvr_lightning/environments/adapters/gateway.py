"""An OpenAI-compatible address on loopback, where each episode has a key of its own."""

import asyncio
import json
import time
from functools import cache
from typing import Any

from aiohttp import web

from rlvr_lightning.environments.adapters.relay import NoMoreTurns, RelayWorld
from rlvr_lightning.environments.base import Message
from rlvr_lightning.errors import brief, require
from rlvr_lightning.execution.background import in_background

MAX_REQUEST_BYTES = 16 * 2**20


class Gateway:
    def __init__(self) -> None:
        self.worlds: dict[str, RelayWorld] = {}  # by key
        self.url = in_background(self._serve(), "gateway").result()  # its own loop, which no agent's code can block

    async def _serve(self) -> str:
        app = web.Application(client_max_size=MAX_REQUEST_BYTES)
        app.router.add_post("/{path:.*}", self._handle)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
        return f"http://127.0.0.1:{runner.addresses[0][1]}/v1"

    async def _handle(self, request: web.Request) -> web.Response:
        world = self.worlds.get(request.headers.get("Authorization", "").removeprefix("Bearer "))
        if world is None:
            return _error(401, "invalid_api_key", "This is not the key of an episode under way.")
        if request.path.rstrip("/") != "/v1/chat/completions":
            return _error(404, "unknown_url", "Only /v1/chat/completions is served.")
        try:
            body = json.loads(await request.read())
            require(body.get("n") in (None, 1), "An episode takes one reply at a time. Leave n out.")
            reply = await asyncio.wrap_future(in_background(world.ask(body["messages"], body.get("tools") or ())))
        except NoMoreTurns:
            return _error(400, "context_length_exceeded", "The episode has used all its turns or tokens.")
        except web.HTTPRequestEntityTooLarge:
            return _error(400, "invalid_request", f"A request may have {MAX_REQUEST_BYTES:,} bytes.")
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError, ConnectionError) as error:
            return _error(400, "invalid_request", brief(error))
        response = _completion(body, reply)
        response.force_close()  # or each client that an agent leaves open would hold a socket
        return response


@cache
def gateway(process: int) -> Gateway:
    """One for each process id, since a fork does not keep the thread that serves."""
    return Gateway()


def _completion(body: dict[str, Any], reply: Message) -> web.Response:
    head = {"id": "chatcmpl-0", "created": int(time.time()), "model": body.get("model", "policy")}
    choice = {"index": 0, "finish_reason": "tool_calls" if "tool_calls" in reply else "stop"}
    if not body.get("stream"):
        head["usage"] = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}  # some clients insist on it
        return web.json_response({**head, "object": "chat.completion", "choices": [choice | {"message": reply}]})
    calls = [{**call, "index": place} for place, call in enumerate(reply.get("tool_calls", ()))]
    delta = {**reply, "tool_calls": calls or None}
    chunk = {**head, "object": "chat.completion.chunk", "choices": [choice | {"delta": delta}]}
    return web.Response(text=f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n", content_type="text/event-stream")


def _error(status: int, code: str, message: str) -> web.Response:
    error = {"message": message, "type": "invalid_request_error", "code": code}
    return web.json_response({"error": error}, status=status)
