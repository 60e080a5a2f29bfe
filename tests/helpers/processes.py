"""Commands in processes of their own. They fork from a server that has imported everything, so each starts at once."""

import multiprocessing
import os
import socket
import sys
import tempfile
import time
from pathlib import Path

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["rlvr_lightning.commands.fit", "peft", "torch.utils.tensorboard", "transformers.models.qwen2.modeling_qwen2"]
)


def _run(target, arguments, environment, log):
    from lightning.pytorch.utilities import rank_zero_only

    for descriptor in 1, 2:
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), descriptor)
    os.environ.update(environment)
    rank_zero_only.rank = int(environment.get("RANK", environment.get("SLURM_PROCID", 0)))  # it is read on import
    sys.exit(target(*arguments))


def command(*arguments):
    from rlvr_lightning.cli import main

    return main([str(argument) for argument in arguments])


class Process:
    """Runs `target(*arguments)`, whose result is the exit code. Leaving the `with` block kills it."""

    def __init__(self, target, *arguments, environment=None):
        self.log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = CONTEXT.Process(target=_run, args=(target, arguments, environment or {}, self.log.name))
        self.process.start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.join()
        self.log.close()

    @property
    def output(self):
        return Path(self.log.name).read_text()

    def wait(self, limit=300):
        self.process.join(limit)
        assert not self.process.is_alive(), f"Still running after {limit} s:\n{self.output}"
        return self.process.exitcode

    def wait_for(self, condition, limit=300):
        """Whether `condition()` came true while the process ran."""
        deadline = time.monotonic() + limit
        while self.process.is_alive():
            if condition():
                return True
            assert time.monotonic() < deadline, f"Still waiting after {limit} s:\n{self.output}"
            time.sleep(0.001)
        return False


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def two_ranks(target, *arguments, slurm=False, limit=600):
    """Run on two ranks over loopback: one node as torchrun would start it, or two as SLURM would."""
    common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": LOOPBACK}
    if slurm:
        common |= {"SLURM_NTASKS": "2", "SLURM_NNODES": "2", "SLURM_NTASKS_PER_NODE": "1", "SLURM_LOCALID": "0"}
        common |= {"SLURM_JOB_ID": "77", "SLURM_JOB_NAME": "job"}
    else:
        common |= {"TORCHELASTIC_RUN_ID": "test", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "GROUP_RANK": "0"}
    names = ("SLURM_PROCID", "SLURM_NODEID") if slurm else ("RANK", "LOCAL_RANK")
    with (
        Process(target, *arguments, environment=common | dict.fromkeys(names, "0")) as first,
        Process(target, *arguments, environment=common | dict.fromkeys(names, "1")) as second,
    ):
        return [first.wait(limit), second.wait(limit)], [first.output, second.output]
