"""The processes of a run on several devices: whether they fit the settings, and how they end."""

import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment, TorchElasticEnvironment

from rlvr_lightning.errors import UserError, brief, require

LOST = re.compile(r"Connection (closed|reset) by|Broken pipe|Timed out waiting")  # gloo raises plain RuntimeErrors


def check_launch(trainer: Trainer) -> None:
    """Left to Lightning, a launch that differs from the settings hangs, or runs several lone copies."""
    require(
        getattr(trainer.strategy, "_start_method", "popen") == "popen",
        "That strategy does not work from the command line. Use --trainer.strategy ddp or fsdp.",
    )
    if TorchElasticEnvironment.detect():
        launcher = "torchrun"
        world = os.environ["WORLD_SIZE"]
        local = os.environ["LOCAL_WORLD_SIZE"]
    elif SLURMEnvironment.detect():
        launcher = "SLURM"
        world = os.environ["SLURM_NTASKS"]
        local = os.environ.get("SLURM_NTASKS_PER_NODE", "1")
    else:
        return
    nodes = int(world) // int(local)
    require(
        (trainer.num_nodes, trainer.num_devices) == (nodes, int(local)),
        f"{launcher} started {nodes} x {local} processes, but the trainer is set for {trainer.num_nodes} x "
        f"{trainer.num_devices}. Start one for each device, "
        f"or set --trainer.num_nodes {nodes} --trainer.devices {local}.",
    )


@contextmanager
def ending_ranks(trainer: Trainer) -> Iterator[None]:
    """See the ranks that Lightning started out, and turn the loss of a rank into a message."""
    patience = 0
    try:
        yield
        patience = 60
    except RuntimeError as error:
        if trainer.world_size == 1 or not (isinstance(error, dist.DistError) or LOST.search(str(error))):
            raise
        if isinstance(error.__context__, UserError):
            raise error.__context__ from None
        raise SystemExit(
            f"error: Rank {trainer.global_rank} lost another rank, which died or stopped with an error of its own "
            f"({brief(error)}). The checkpoints are intact: resume from last.ckpt."
        ) from error
    finally:
        watched = getattr(trainer.strategy.launcher, "procs", [])
        children = list(watched)
        watched.clear()  # or Lightning's watcher would answer a child's exit code by killing this process
        for child in children:
            try:
                child.wait(patience)
            except subprocess.TimeoutExpired:
                child.kill()
                child.wait()
