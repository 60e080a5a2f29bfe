"""An OpenAI-compatible address on loopback, where each episode has a key of its own."""

import json
import os
import threading
import time
from contextlib import suppress
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from rlvr_lightning.environments.adapters.relay import NoMoreTurns, RelayWorld
from rlvr_lightning.environments.background import in_background
from rlvr_lightning.environments.base import Message
from rlvr_lightning.errors import brief, require

MAX_REQUEST_BYTES = 16 * 2**20


class Gateway(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.worlds: dict[str, RelayWorld] = {}  # by key
        threading.Thread(target=self.serve_forever, daemon=True).start()


def gateway() -> Gateway:
    """This process's own."""
    return _gateway_of(os.getpid())


@cache
def _gateway_of(process: int) -> Gateway:
    return Gateway()


class _Handler(BaseHTTPRequestHandler):
    server: Gateway

    def do_POST(self) -> None:
        world = self.server.worlds.get(self.headers.get("Authorization", "").removeprefix("Bearer "))
        try:
            size = int(self.headers.get("Content-Length", 0))
            require(0 <= size <= MAX_REQUEST_BYTES, f"A request may have {MAX_REQUEST_BYTES:,} bytes.")
            body = self.rfile.read(size)
            if world is None:
                return self._refuse(401, "invalid_api_key", "This is not the key of an episode under way.")
            if self.path.rstrip("/") != "/v1/chat/completions":
                return self._refuse(404, "unknown_url", "Only /v1/chat/completions is served.")
            request = json.loads(body)
            require(request.get("n") in (None, 1), "An episode takes one reply at a time. Leave n out.")
            reply = in_background(world.ask(request["messages"], request.get("tools") or ())).result()
        except NoMoreTurns:
            return self._refuse(400, "context_length_exceeded", "The episode has used all its turns or tokens.")
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            return self._refuse(400, "invalid_request", brief(error))
        return self._answer(request, reply)

    def _answer(self, request: dict[str, Any], reply: Message) -> None:
        head = {"id": "chatcmpl-0", "created": int(time.time()), "model": request.get("model", "policy")}
        choice = {"index": 0, "finish_reason": "tool_calls" if "tool_calls" in reply else "stop"}
        usage = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}  # some clients insist on it
        if not request.get("stream"):
            whole = {**head, "object": "chat.completion", "choices": [choice | {"message": reply}], "usage": usage}
            return self._send(200, "application/json", json.dumps(whole))
        calls = [{**call, "index": place} for place, call in enumerate(reply.get("tool_calls", ()))]
        delta = {**reply, "tool_calls": calls or None}
        chunk = {**head, "object": "chat.completion.chunk", "choices": [choice | {"delta": delta}]}
        return self._send(200, "text/event-stream", f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n")

    def _refuse(self, status: int, code: str, message: str) -> None:
        error = {"message": message, "type": "invalid_request_error", "code": code}
        self._send(status, "application/json", json.dumps({"error": error}))

    def _send(self, status: int, kind: str, text: str) -> None:
        with suppress(ConnectionError):  # the agent may have been cancelled
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(text.encode())))
            self.end_headers()
            self.wfile.write(text.encode())

    def log_message(self, format: str, *args: Any) -> None:
        """Requests are not logged."""
