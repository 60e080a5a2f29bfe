"""One worker process, as the training process sees it. Its coroutines run on one event loop."""

import asyncio
import json
import pickle
import socket
import struct
import subprocess
import sys
import time
from contextlib import suppress
from itertools import count
from typing import Any

from rlvr_lightning.execution import watchdog
from rlvr_lightning.execution.failures import Died, Failure, Lost, Overtime
from rlvr_lightning.execution.workers.child import CANCEL, PENDING, RAISED

GRACE = 2.0  # seconds in which a worker must cancel an async call
CLOSING_SECONDS = 5.0
HEADER = struct.Struct("!i")  # that of multiprocessing's connections
PROGRAM = (
    "import json, sys; descriptor, sys.path[:] = json.loads(sys.argv.pop());"
    "__import__('rlvr_lightning.execution.workers.child', fromlist=['main']).main(descriptor)"
)


class Process:
    def __init__(self, folder: str) -> None:
        self._socket, far_end = socket.socketpair()
        with far_end:
            self._process = subprocess.Popen(
                [sys.executable, "-c", PROGRAM, json.dumps([far_end.fileno(), list(map(str, sys.path))])],
                pass_fds=[far_end.fileno()],
                stdin=subprocess.DEVNULL,
                cwd=folder,
                start_new_session=True,  # Ctrl-C is for the run, which finishes its step
            )
        watchdog.guard_worker(self._process.pid)
        self.is_alive = True
        self.ended_in_async_code = False  # or at least with an async call under way
        self._numbers = count()
        self._answers: dict[int, asyncio.Queue[tuple[int, Any]]] = {}  # of the calls under way
        self._plain_seconds = 0.0  # in all. Async calls stand still meanwhile.
        self._plain_call: asyncio.Event | None = None

    async def connect(self) -> None:
        reader, self._writer = await asyncio.open_connection(sock=self._socket.dup())
        self._listener = asyncio.create_task(self._listen(reader))

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                [size] = HEADER.unpack(await reader.readexactly(HEADER.size))
                number, status, value = pickle.loads(await reader.readexactly(size))
                if number in self._answers:
                    self._answers[number].put_nowait((status, value))
        self._writer.close()
        self._end(Died("ended its process"))

    def _send(self, number: int, method: str, arguments: bytes) -> None:
        data = pickle.dumps((number, method, arguments))
        self._writer.write(HEADER.pack(len(data)) + data)

    async def begin(self, method: str, arguments: bytes, seconds: float | None) -> tuple[int | None, Any]:
        """Make a call. Returns None and its result, or for an async one its number, to `finish` it by."""
        if not self.is_alive:
            raise Lost("lost its process")
        number = next(self._numbers)
        self._answers[number] = asyncio.Queue()
        self._plain_call = asyncio.Event()
        start = time.monotonic()
        status = RAISED
        try:
            self._send(number, method, arguments)
            if (answer := await self._answer(number, seconds)) is None:
                self._end(Overtime.after(seconds))
            status, value = answer or await self._answers[number].get()
        finally:
            self._plain_seconds += 0 if status == PENDING else time.monotonic() - start
            self._plain_call.set()
            if status != PENDING:
                del self._answers[number]
        if status == RAISED:
            raise value
        return number if status == PENDING else None, value

    async def finish(self, number: int, seconds: float | None) -> Any:
        try:
            if (answer := await self._answer_between_plain_calls(number, seconds)) is None:
                self._send(number, CANCEL, b"")
                if (answer := await self._answer_between_plain_calls(number, GRACE)) is None:
                    self._end(Overtime.after(seconds))  # something blocks its event loop
                    answer = await self._answers[number].get()
                elif self.is_alive:
                    raise Overtime.after(seconds)
        finally:
            del self._answers[number]
        if answer[0] == RAISED:
            raise answer[1]
        return answer[1]

    async def _answer(self, number: int, seconds: float | None) -> tuple[int, Any] | None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                return await self._answers[number].get()
        await asyncio.sleep(0.05)  # it may be this process that has stood still, with the answer waiting
        return None if self._answers[number].empty() else self._answers[number].get_nowait()

    async def _answer_between_plain_calls(self, number: int, seconds: float | None) -> tuple[int, Any] | None:
        while True:
            before = self._plain_seconds
            if answer := await self._answer(number, seconds):
                return answer
            assert self._plain_call
            await self._plain_call.wait()
            if (seconds := self._plain_seconds - before) == 0:
                return None if self._answers[number].empty() else self._answers[number].get_nowait()

    def _end(self, failure: Failure) -> None:
        """Kill the process. The failure is a call's own only if no other was under way."""
        waiting = [answers for answers in self._answers.values() if answers.empty()]
        is_plain = self._plain_call is not None and not self._plain_call.is_set()
        self.ended_in_async_code |= self.is_alive and len(waiting) > is_plain
        for answers in waiting:
            is_own = self.is_alive and len(waiting) == 1
            answers.put_nowait((RAISED, failure if is_own else Lost("lost its process")))
        self.kill()

    # These may be called from any thread.

    def hang_up(self) -> None:
        """Let it end as a script does. One that is in the middle of a call is not waited for."""
        self._closing_until = time.monotonic() + (0 if self._answers else CLOSING_SECONDS)
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def wait_or_kill(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0, self._closing_until - time.monotonic()))
        self.kill()

    def kill(self) -> None:
        if self.is_alive:
            self.is_alive = False
            watchdog.kill_tree(self._process.pid)
            self._process.wait()
            watchdog.guard_worker(self._process.pid, is_alive=False)
            self._socket.close()
