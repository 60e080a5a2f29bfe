"""A time limit that ends any call, by making the call in a child process."""

import os
import signal
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from rlvr_lightning.errors import UserError, described


class Failure(Exception):
    """The call raised, took too long or killed its process. The message finishes a sentence about the function."""

    details = ""  # the traceback


class Overtime(Failure):
    pass


class Worker:
    """Calls `function` in a forked child, which lives on between calls and so keeps the function's state.

    A thread cannot be stopped, and an alarm neither interrupts C code nor works off the main thread. In the child the
    function has a main thread and the alarm to itself. With no `seconds`, or no fork (Windows), it runs in-process.
    """

    def __init__(self, function: Callable[..., Any], seconds: float | None) -> None:
        self.function = function
        self.seconds = seconds if hasattr(os, "fork") else None
        self._lock = threading.RLock()
        self._owner = 0  # the process whose child is running

    def __reduce__(self) -> tuple[Any, ...]:
        return Worker, (self.function, self.seconds)

    def __call__(self, *args: Any) -> Any:
        with self._lock:
            if self.seconds is None:
                return _attempt(self.function, args)
            self.start()
            try:
                self._pipe.send(args)
                if not self._pipe.poll(self.seconds):
                    raise Overtime(f"did not finish in {self.seconds:g} s")
                result = self._pipe.recv()
            except BaseException as error:  # after Ctrl-C too: a late answer must not be taken for the next call's
                self._owner = 0
                self._stop()
                if isinstance(error, EOFError | ConnectionError):
                    raise Failure("ended its process") from None
                raise
        if isinstance(result, Failure):
            raise result
        return result

    def start(self) -> None:
        """Fork now. That is cheapest before a model is loaded."""
        if self.seconds is None or self._owner == os.getpid():
            return
        self._pipe, far_end = Pipe()
        _flush()
        if (child := os.fork()) == 0:
            try:
                os.setsid()  # a group of its own, so that whatever the function starts is ended with it
                self._pipe.close()
                _serve(self.function, far_end, self.seconds)
            finally:
                os._exit(0)
        far_end.close()
        self._owner = os.getpid()
        self._stop = weakref.finalize(self, _kill, child, self._owner)


def _kill(child: int, owner: int) -> None:
    if os.getpid() == owner:  # later children inherit this finalizer
        for kill in (os.kill, os.killpg):
            with suppress(OSError):
                kill(child, signal.SIGKILL)
        with suppress(OSError):
            os.waitpid(child, 0)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()


def _serve(function: Callable[..., Any], pipe: Connection, seconds: float) -> None:
    # SLURM signals every process of a job, and the run needs this one to finish its step. Programs that the function
    # starts would inherit SIG_IGN, but not a handler.
    for number in signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP, signal.SIGINT:
        signal.signal(number, lambda *_: None)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # its thread pool does not survive a fork
    while True:
        args = pipe.recv()
        # Should the parent be killed, this limit on processor time still ends a busy loop.
        signal.setitimer(signal.ITIMER_PROF, 2 * seconds * (os.cpu_count() or 1))
        try:
            result = _attempt(function, args)
        except Failure as failure:
            result = failure
        signal.setitimer(signal.ITIMER_PROF, 0)
        _flush()
        pipe.send(result)


def _attempt(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    try:
        return function(*args)
    except Failure:
        raise
    except (Exception, SystemExit) as error:
        failure = Failure(f"failed ({error})" if isinstance(error, UserError) else f"raised {described(error)}")
        failure.details = traceback.format_exc()
        raise failure from error
