"""Where users' async functions run."""

import asyncio
import inspect
import os
import threading
from collections.abc import Awaitable
from concurrent.futures import Future, wait
from functools import cache
from typing import Any


def in_background(awaitable: Awaitable[Any]) -> Future[Any]:
    """Start it on the process's own event loop. Cancelling the future cancels it."""

    async def run() -> Any:
        try:
            return await awaitable
        except SystemExit as stop:  # it would end the loop itself
            raise RuntimeError(f"sys.exit({stop.code!r}) was called") from stop

    return asyncio.run_coroutine_threadsafe(run(), _event_loop(os.getpid()))


def resolved(value: Any) -> Any:
    """What a plain or an async function has returned, once it is there."""
    if not inspect.isawaitable(value):
        return value
    future = in_background(value)
    try:
        while not future.done():
            wait([future], timeout=0.1)  # a thread can be interrupted only between waits
        return future.result()
    finally:
        future.cancel()


@cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """One lasting loop, since async clients bind to the first. Its own thread spares a notebook's running loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
