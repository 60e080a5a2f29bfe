"""Linear layers made ready for sampling, where every weight is read once for each position and never changes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

Product = Callable[[Tensor], Tensor]

PACK_FROM = 2**16  # weights in a layer: below this, the call costs more than the product
PACK_UP_TO = 2**30  # weights in the model: packing makes a copy


def compute_dtype(weight: Tensor) -> torch.dtype:
    device = weight.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype


@contextmanager
def ready_to_sample(model: nn.Module) -> Iterator[None]:
    """Cast the weights once, as autocast does not without gradients, and on a CPU lay them out for oneDNN."""
    pack = sum(weight.numel() for weight in model.parameters()) <= PACK_UP_TO
    layers = [layer for layer in model.modules() if "forward" not in vars(layer)]
    changed = [layer for layer in layers if type(layer) is nn.Linear or _is_plain_lora(layer)]
    try:
        with torch.no_grad():
            for layer in changed:
                layer.forward = _product(layer, pack) if type(layer) is nn.Linear else _adapted(layer)
        yield
    finally:
        for layer in changed:
            vars(layer).pop("forward", None)


def _product(layer: Any, pack: bool) -> Product:
    dtype = compute_dtype(layer.weight)
    weight, bias = layer.weight.to(dtype), None if layer.bias is None else layer.bias.to(dtype)
    if not (pack and weight.numel() >= PACK_FROM and _onednn_takes(weight)):
        return lambda x: linear(x.to(dtype), weight, bias)
    weight, product = torch.ops.mkldnn._reorder_linear_weight(weight, 16), torch.ops.mkldnn._linear_pointwise.default
    return lambda x: product(x.to(dtype), weight, bias, "none", [], "")


def _onednn_takes(weight: Tensor) -> bool:
    if weight.device.type != "cpu" or not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return False
    if not (torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")):
        return False
    return weight.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _is_plain_lora(layer: Any) -> bool:
    if type(layer).__module__ != "peft.tuners.lora.layer" or type(layer).__name__ != "Linear":
        return False
    return list(layer.lora_A) == layer.active_adapters == ["default"] and not (
        layer.lora_variant or layer.lora_bias["default"] or layer.merged or layer.disable_adapters
    )


def _adapted(layer: Any) -> Product:
    """Not folded into the base weight: bf16 would round a young adapter away, and the update would still see it."""
    down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    dtype = compute_dtype(down)
    down, up = down.T.to(dtype).contiguous(), (up.T * layer.scaling["default"]).to(dtype).contiguous()
    base = layer.base_layer

    def forward(x: Tensor) -> Tensor:
        x = x.to(dtype)
        y = base.forward(x)
        y.view(-1, y.shape[-1]).addmm_(x.reshape(-1, x.shape[-1]) @ down, up)
        return y

    return forward
