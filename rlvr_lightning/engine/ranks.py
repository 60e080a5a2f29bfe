"""What the ranks of a run tell each other. With one process, it talks to itself."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from rlvr_lightning.errors import RunStopped, UserError


def own_rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def own_share(count: int) -> slice:
    """This rank's run of neighbouring items: neighbours share the most tokens."""
    return slice(-(-count * own_rank() // world_size()), -(-count * (own_rank() + 1) // world_size()))


def from_all_ranks(value: Any) -> list[Any]:
    """Each rank's `value`, in rank order."""
    if not (dist.is_available() and dist.is_initialized()):
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@contextmanager
def failing_together() -> Iterator[None]:
    """A UserError on one rank is raised on all, so that none is left waiting. All ranks must enter."""
    try:
        yield
    except UserError as error:
        failures = from_all_ranks((str(error), isinstance(error, RunStopped)))
        if isinstance(error, RunStopped) and not all(saves for _, saves in filter(None, failures)):
            raise UserError(str(error)) from error  # saving takes all ranks
        raise
    if failures := list(filter(None, from_all_ranks(None))):
        raise (RunStopped if all(saves for _, saves in failures) else UserError)(failures[0][0])
