"""Running a model's Python inside bubblewrap. This is the only place where model text is executed."""

import asyncio
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from rlvr_lightning.errors import UserError, require

NOBODY = 65534
SCRATCH_BYTES = 16 * 2**20
# All that the code sees of the machine, read-only. Not /usr whole: users keep work in /usr/src and /usr/local.
SYSTEM = ("/usr/bin", "/usr/lib", "/usr/lib64", "/bin", "/lib", "/lib64")
PYTHON = "/usr/bin/python3"
# It runs first inside. The tests' verdict is a secret that is written only after their last line.
RUNNER = """\
import os, resource, sys, traceback

def main():
    memory, processes, output = map(int, sys.argv[1:])
    for limit, value in ("AS", memory), ("NPROC", processes), ("FSIZE", output), ("CORE", 0), ("NOFILE", 64):
        resource.setrlimit(getattr(resource, "RLIMIT_" + limit), (value, value))
    secret, tests, code = sys.stdin.read().split("\\0", 2)
    names = {"__name__": "solution" if secret else "__main__"}
    try:
        exec(compile(code, "<code>", "exec"), names)
        exec(compile(tests, "<tests>", "exec"), names)
    except Exception as error:
        traceback.print_exception(type(error), error, error.__traceback__.tb_next)
        sys.exit(1)
    os.write(2, secret.encode())

main()
"""


class Ran(NamedTuple):
    passed: bool  # the code and its tests ran to their end
    output: str


@dataclass(frozen=True)
class Sandbox:
    """The system's Python with its standard library, with no network and none of the user's files.

    Args:
        seconds: Of wall time.
        memory_mib: For each process.
        processes: Processes and threads at once.
        output_bytes: That the code may print, or write to one file.
    """

    seconds: float = 10.0
    memory_mib: int = 512
    processes: int = 8
    output_bytes: int = 1_000_000

    def __post_init__(self) -> None:
        require(min(vars(self).values()) > 0, "The sandbox's limits must be above 0.")
        _require_sandbox(shutil.which("bwrap"))

    def run(self, code: str, tests: str = "") -> Ran:
        """Run `code`, and then `tests` among its names."""
        limits = self.memory_mib * 2**20, self.processes + 1, self.output_bytes  # bubblewrap keeps one process inside
        return _run(code, tests, limits, self.seconds)


@cache
def _require_sandbox(program: str | None) -> None:
    refusal = "The model's code is run only in a sandbox, which needs Linux, bubblewrap and the system's Python"
    if not (sys.platform == "linux" and program and Path(PYTHON).exists()):
        raise UserError(f"{refusal}. On Debian or Ubuntu: apt install bubblewrap python3")
    trial = _run("", "pass", (2**29, 8, 10_000), seconds=60)
    require(trial.passed, f"{refusal}. It does not start here ({trial.output.strip()[:200]}). Allow user namespaces.")


def _run(code: str, tests: str, limits: tuple[int, int, int], seconds: float) -> Ran:
    secret = secrets.token_hex() if tests else ""
    command = [str(shutil.which("bwrap")), "--unshare-all", "--unshare-user", "--die-with-parent", "--new-session"]
    for path in SYSTEM:
        command += ["--ro-bind-try", path, path]
    command += ["--dev", "/dev", "--size", str(SCRATCH_BYTES), "--tmpfs", "/tmp", "--chdir", "/tmp"]
    command += ["--remount-ro", "/dev", "--remount-ro", "/", "--disable-userns"]
    command += [PYTHON, "-s", "-S", "-u", "-X", "utf8", "-c", RUNNER, *map(str, limits)]
    # Files and not pipes, so that the limit on a file's size bounds the output.
    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as printed:
        given.write("\0".join([secret, tests.replace("\0", ""), code]).encode(errors="replace"))
        given.seek(0)
        is_root = os.geteuid() == 0  # whom no limit on processes binds
        try:
            status = subprocess.run(
                command,
                stdin=given,
                stdout=printed,
                stderr=printed,
                env={"PYTHONHASHSEED": "0"},
                cwd="/",
                timeout=seconds,
                start_new_session=True,  # Ctrl-C is for the run, which finishes its step
                user=NOBODY if is_root else None,
                group=NOBODY if is_root else None,
                extra_groups=[] if is_root else None,
            ).returncode
        except subprocess.TimeoutExpired:
            status = None
        printed.seek(0)
        output = printed.read(limits[2]).decode(errors="replace")
    ending = f"\nStopped after {seconds:g} seconds." if status is None else ""
    return Ran(status == 0 and secret in output, (output.replace(secret, "") if secret else output) + ending)


def python_tool(sandbox: Sandbox | None = None) -> Callable[[str], Awaitable[str]]:
    """The tool `run_python`. Each call starts afresh."""
    chosen = sandbox or Sandbox()

    async def run_python(code: str) -> str:
        """Run a Python program, and return what it prints.

        Args:
            code: The program. It may import the standard library.
        """
        return (await asyncio.to_thread(chosen.run, code)).output

    return run_python


READY_MADE_TOOLS = {"run_python": python_tool}
