"""The working precision of linear layers, and a leaner LoRA layer."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

ADAPTER = "default"


def compute_dtype(weight: Tensor) -> torch.dtype:
    device = weight.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype


def is_plain_lora(layer: Any) -> bool:
    if (type(layer).__module__, type(layer).__name__) != ("peft.tuners.lora.layer", "Linear"):
        return False
    return list(layer.lora_A) == layer.active_adapters == [ADAPTER] and not (
        layer.lora_variant or layer.lora_bias[ADAPTER] or layer.merged or layer.disable_adapters
    )


def lora(layer: Any, x: Tensor) -> Tensor:
    """What peft's layer computes, without its casts to fp32 and back."""
    y = layer.base_layer(x := x.to(compute_dtype(x)))
    down = layer.lora_A[ADAPTER].weight.to(y.dtype)
    up = layer.lora_B[ADAPTER].weight.to(y.dtype)
    low = linear(x.flatten(0, -2), down)
    return torch.addmm(y.flatten(0, -2), low, up.T, alpha=layer.scaling[ADAPTER]).view_as(y)
