"""Calling users' code under a time limit: right here, or in a thread that one episode has to itself."""

import ctypes
import inspect
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from queue import SimpleQueue
from types import FrameType
from typing import Any

from rlvr_lightning.environments.background import in_background, resolved
from rlvr_lightning.errors import UserError


class _TimeIsUp(BaseException):
    """Raised inside the user's code, whose `except Exception` must not catch it."""


def overtime(seconds: float | None) -> UserError:
    return UserError(f"it did not finish in {seconds:g} s. Make it faster, or raise --data.time_limit.")


def has_alarm() -> bool:
    return hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread()


def call_within(seconds: float | None, function: Callable[..., Any], *args: Any) -> Any:
    """Call a plain or async function, and wait for it. An alarm ends it, or else it is left behind in a thread."""
    if seconds is None:
        return resolved(function(*args))
    if not has_alarm():
        lane = Lane()
        future = lane.start(function, *args)
        finished = wait([future], seconds).done
        lane.interrupt()
        lane.end()
        if not finished:
            raise overtime(seconds)
        return future.result()
    handler = signal.signal(signal.SIGALRM, _ring)
    pending = signal.setitimer(signal.ITIMER_REAL, seconds, 1.0)  # again each second, in case it is swallowed
    try:
        try:
            return resolved(function(*args))
        finally:
            signal.setitimer(signal.ITIMER_REAL, *pending)
    except _TimeIsUp as error:
        raise overtime(seconds) from error
    finally:
        signal.signal(signal.SIGALRM, signal.SIG_DFL if handler is None else handler)


def _ring(number: int, frame: FrameType | None) -> None:
    raise _TimeIsUp


class Idleness:
    """The time that about the last thousand calls spent off the processor.

    One long pause says little: on a busy machine any call may lose its turn.
    """

    MEMORY = 0.999
    SECONDS = 0.04  # in all
    SECONDS_A_CALL = 0.002

    def __init__(self) -> None:
        self.seconds = 0.0
        self.calls = 0.0

    def add(self, seconds: float) -> None:
        self.seconds = self.MEMORY * self.seconds + seconds
        self.calls = self.MEMORY * self.calls + 1

    @property
    def is_waiting(self) -> bool:
        return self.seconds > max(self.SECONDS, self.SECONDS_A_CALL * self.calls)


class Lane:
    """Runs plain functions in one thread, since things like sqlite insist on that, and async ones on the shared loop.

    A pool would not do: its threads cannot be left behind, so one that hangs would keep the process from ending.
    """

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[..., Any], tuple[Any, ...]] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self.latest: Future[Any] | None = None

    @property
    def is_busy(self) -> bool:
        return self.latest is not None and not self.latest.done()

    def start(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        if inspect.iscoroutinefunction(function):
            self.latest = in_background(_awaiting(function, args))
            return self.latest
        self.latest = Future()
        self._jobs.put((self.latest, function, args))
        if self._thread is None:
            self._thread = threading.Thread(target=self._work, daemon=True)
            self._thread.start()
        return self.latest

    def _work(self) -> None:
        while True:
            with suppress(_TimeIsUp):  # it may arrive just after the call that it was meant for
                if (job := self._jobs.get()) is None:
                    return
                future, function, args = job
                if future.set_running_or_notify_cancel():
                    try:
                        future.set_result(resolved(function(*args)))
                    except BaseException as error:
                        future.set_exception(error)

    def interrupt(self) -> None:
        """End the call under way, at its next line of Python. One that is blocked in C stays, and harms nothing."""
        if self.latest and self.is_busy and not self.latest.cancel() and self._thread:
            thread = ctypes.c_ulong(self._thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(_TimeIsUp))

    def end(self) -> None:
        self._jobs.put(None)


async def _awaiting(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    return await function(*args)
