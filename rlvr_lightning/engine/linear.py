"""Quicker linear layers. A small model decodes at the pace of its calls, not of its arithmetic."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

ADAPTER = "default"
SIBLINGS = [("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3")]  # each reads one input
COPY_UP_TO = 2**30  # weights in the model: joining and packing layers makes a copy of them
PACK_FROM = 2**16  # weights in a product: below this, oneDNN's call costs more than it saves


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
    down, up = layer.lora_A[ADAPTER].weight.to(y.dtype), layer.lora_B[ADAPTER].weight.to(y.dtype)
    low = linear(x.flatten(0, -2), down)
    return torch.addmm(y.flatten(0, -2), low, up.T, alpha=layer.scaling[ADAPTER]).view_as(y)


@contextmanager
def ready_to_sample(model: nn.Module) -> Iterator[None]:
    """Cast the weights once, as autocast does not without gradients. In a small model, also join and pack them."""
    forwards: dict[nn.Module, Callable[[Tensor], Tensor]] = {}
    with torch.no_grad():
        if sum(weight.numel() for weight in model.parameters()) <= COPY_UP_TO:
            for layers in _groups(model):
                joined = Joined(layers)
                forwards |= {layer: partial(joined.part, index) for index, layer in enumerate(layers)}
        else:
            forwards = {m: _product(m.weight, m.bias, False) for m in model.modules() if type(m) is nn.Linear}
    before = {layer: layer.forward for layer in forwards}
    try:
        for layer, forward in forwards.items():
            vars(layer)["forward"] = forward
        yield
    finally:
        for layer, forward in before.items():
            vars(layer)["forward"] = forward


def _groups(module: nn.Module) -> Iterator[list[Any]]:
    """The plain linear layers under `module`, with or without an adapter. Siblings come together."""
    children: dict[str, Any] = dict(module.named_children())
    layers = {n: m for n, m in children.items() if type(m.base_layer if is_plain_lora(m) else m) is nn.Linear}
    for name in children.keys() - layers.keys():
        yield from _groups(children[name])
    for names in SIBLINGS:
        if layers.keys() >= set(names) and len({layers[name].in_features for name in names}) == 1:
            yield [layers.pop(name) for name in names]
    yield from ([layer] for layer in layers.values())


class Joined:
    """Layers that read one input, and their adapters' first halves, as one matrix product.

    Adapters are not folded into the weights: bf16 would round a young one away, and the update would still see it.
    """

    def __init__(self, layers: list[Any]) -> None:
        bases = [getattr(layer, "base_layer", layer) for layer in layers]
        dtype, self.sizes = compute_dtype(bases[0].weight), [base.out_features for base in bases]
        weights = [base.weight for base in bases]
        biases = [base.weight.new_zeros(base.out_features) if base.bias is None else base.bias for base in bases]
        ups = [base.weight.new_zeros(0, base.out_features) for base in bases]
        for index, layer in enumerate(layers):
            if layer is not bases[index]:
                weights.append(layer.lora_A[ADAPTER].weight)
                biases.append(weights[-1].new_zeros(len(weights[-1])))
                ups[index] = layer.lora_B[ADAPTER].weight.T * layer.scaling[ADAPTER]
        self.up = torch.block_diag(*(up.to(dtype) for up in ups))
        weight = torch.cat([each.to(dtype) for each in weights]) if len(weights) > 1 else weights[0]
        self.product = _product(weight, torch.cat(biases) if any(b.bias is not None for b in bases) else None, True)
        self.input: Tensor | None = None
        self.outputs: tuple[Tensor, ...] = ()

    def part(self, index: int, x: Tensor) -> Tensor:
        if x is not self.input:
            y = self.product(x)
            if self.up.shape[0]:
                main, low = y.view(-1, y.shape[-1]).split_with_sizes(self.up.shape[::-1], 1)
                y = torch.addmm(main, low, self.up).view(*x.shape[:-1], -1)
            if len(self.sizes) == 1:
                return y
            self.input, self.outputs = x, y.split_with_sizes(self.sizes, -1)
        output = self.outputs[index]
        if index == len(self.sizes) - 1:  # or every layer would hold on to its activations
            self.input, self.outputs = None, ()
        return output


def _product(weight: Tensor, bias: Tensor | None, pack: bool) -> Callable[[Tensor], Tensor]:
    dtype = compute_dtype(weight)
    weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
    if not (pack and weight.numel() >= PACK_FROM and _onednn_takes(weight)):
        return lambda x: linear(x.to(dtype), weight, bias)
    weight, product = torch.ops.mkldnn._reorder_linear_weight(weight, 16), torch.ops.mkldnn._linear_pointwise.default
    return lambda x: product(x.to(dtype), weight, bias, "none", [], "")


def _onednn_takes(weight: Tensor) -> bool:
    if not (weight.is_cpu and torch.backends.cpu.get_cpu_capability().startswith("AVX")):
        return False
    if not (torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")):
        return False
    return weight.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()
