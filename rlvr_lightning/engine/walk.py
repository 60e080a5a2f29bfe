"""Runs a stock Hugging Face model over tree nodes.

Only attention and LFM2's short convolution look at other tokens. Inside `walking`, both ask a `Walk` for a
node's ancestors. Outside it the model is unchanged.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, GradientCheckpointingLayer

from rlvr_lightning.engine.linear import is_plain_lora, lora

ATTENTION = "rlvr_tree"
LAYER_TYPES = {"full_attention", "sliding_attention", "conv"}


class Unsupported(Exception):
    """The model does something that the tree cannot reproduce."""


class Walk(Protocol):
    """One forward pass over n nodes."""

    tokens: Tensor  # [n]
    depths: Tensor  # [n]

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        """Attention over each node and its ancestors. q [heads, n, d], k and v [kv heads, n, d] -> [n, heads, d]."""

    def recall(self, layer: nn.Module, x: Tensor, taps: int) -> Tensor:
        """x [n, c] -> [n, taps, c]: its value at the nearest ancestors, oldest first, and at the node itself."""


_active: ContextVar[Walk | None] = ContextVar("walk", default=None)


@contextmanager
def walking(config: Any, walk: Walk | None) -> Iterator[None]:
    before, token = config._attn_implementation, _active.set(walk)
    if walk is not None:
        config._attn_implementation = ATTENTION
    try:
        yield
    finally:
        config._attn_implementation = before
        _active.reset(token)


def hidden_states(model: Any, walk: Walk) -> Tensor:
    """The output head's input at each node: [n, hidden]."""
    with walking(model.config, walk):
        output = model.base_model(input_ids=walk.tokens[None], position_ids=walk.depths[None], use_cache=False)
    return output.last_hidden_state[0]


def _attention(
    layer: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any = None, scaling: float | None = None, **kwargs: Any
) -> tuple[Tensor, None]:
    # A short probe would not notice these.
    if attention_mask is not None or any(
        kwargs.get(name) is not None for name in ("softcap", "s_aux", "position_bias")
    ):
        raise Unsupported("its attention has a mask, cap, sink or bias of its own")
    config, walk = getattr(layer, "config", None), _active.get()
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if slides and getattr(config, "sliding_window", None) and "sliding_window" not in kwargs:
        raise Unsupported("its sliding window is known only to its mask")
    assert walk is not None
    scale = q.shape[-1] ** -0.5 if scaling is None else scaling
    # A CPU is faster in fp32 here: its bf16 kernels are compiled for each shape, and a tree's shapes keep changing.
    dtype = torch.float32 if v.is_cpu else v.dtype
    with torch.autocast(v.device.type, enabled=False):
        output = walk.attend(layer, q[0].to(dtype), k[0].to(dtype), v[0].to(dtype), scale, kwargs.get("sliding_window"))
    return output.to(v.dtype)[None], None


AttentionInterface.register(ATTENTION, _attention)


def _short_conv(layer: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if (walk := _active.get()) is None:
        return type(layer).forward(layer, hidden_states, *args, **kwargs)
    gate_in, gate_out, x = layer.in_proj(hidden_states)[0].chunk(3, dim=-1)
    kernel = layer.conv.weight[:, 0].T  # [taps, c]
    mixed = (walk.recall(layer, gate_in * x, len(kernel)) * kernel).sum(1)
    if layer.conv.bias is not None:
        mixed = mixed + layer.conv.bias
    return layer.out_proj((gate_out * mixed)[None])


def _lora(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if _active.get() is None or not is_plain_lora(layer):
        return type(layer).forward(layer, x, *args, **kwargs)
    return lora(layer, x)


def prepare(model: Any) -> None:
    """Make `model` walkable, or raise Unsupported."""
    if unknown := set(getattr(model.config, "layer_types", None) or ()) - LAYER_TYPES:
        raise Unsupported(f"it has {', '.join(sorted(unknown))} layers")
    if getattr(model.config, "window_size", None) or getattr(model.config, "attention_chunk_size", None):
        raise Unsupported("it has local attention of its own kind")
    for layer in model.modules():
        if type(layer).__name__ == "Lfm2ShortConv":
            layer.forward = partial(_short_conv, layer)
        elif is_plain_lora(layer):
            layer.forward = partial(_lora, layer)


def checkpoint_layers(model: Any) -> int:
    """Recompute each layer's activations in the backward pass. Returns the number of layers.

    The switch in transformers works only in training mode, which would bring dropout back.
    """

    def forward(inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return inner(*args, **kwargs)
        walk = _active.get()

        def again(*args: Any) -> Any:
            with walking(model.config, walk):
                return inner(*args, **kwargs)

        return checkpoint(again, *args, use_reentrant=False)

    layers = decoder_layers(model)
    for layer in layers:
        layer.forward = partial(forward, layer.forward)
    return len(layers)


def decoder_layers(model: nn.Module) -> list[Any]:
    return [layer for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer)]
