"""FSDP2 for a policy. On an unsharded one, all but `shard` do nothing."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from rlvr_lightning.engine.tree.walk import decoder_layers


def shard(policy: nn.Module, mesh: Any) -> None:
    quantized = {parameter for parameter in policy.parameters() if not parameter.is_floating_point()}
    for module in *decoder_layers(policy), policy:
        fully_shard(module, mesh=mesh, ignored_params=quantized)


@contextmanager
def gathered(policy: nn.Module) -> Iterator[None]:
    """Hold all weights on every rank, so that each can run as many no-grad passes as it likes. All ranks must enter."""
    # One without hooks is gathered already.
    units: list[Any] = [each for each in policy.modules() if isinstance(each, FSDPModule) and each._forward_pre_hooks]
    hooks = [(unit._forward_pre_hooks, unit._forward_hooks) for unit in units]
    for unit in units:
        unit.unshard()
        # FSDP's hooks record the order of passes and prefetch by it, which would set ranks with uneven work apart.
        unit._forward_pre_hooks = OrderedDict()
        unit._forward_hooks = OrderedDict()
    try:
        yield
    finally:
        for unit, own in zip(units, hooks, strict=True):
            unit._forward_pre_hooks, unit._forward_hooks = own
            unit.reshard()


def is_sharded(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor)


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def sharded_like(parameter: Tensor, tensor: Tensor) -> Tensor:
    """A whole `tensor`, sharded as `parameter` is."""
    if not isinstance(parameter, DTensor):
        return tensor
    return distribute_tensor(tensor, parameter.device_mesh, parameter.placements, src_data_rank=None)
