"""Log-probabilities from hidden states, in chunks, with no logits kept for the backward pass."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from rlvr_lightning.engine.linear import compute_dtype

CHUNK = 2**23  # logits at a time: 32 MB in fp32


def tempered(logits: Tensor, temperature: float) -> Tensor:
    """Log-probabilities in fp32."""
    return (logits if temperature == 1 else logits.float() / temperature).log_softmax(-1, dtype=torch.float32)


def entropy_of(logp: Tensor) -> Tensor:
    return -(logp.exp() * logp.clamp(min=-1e4)).sum(-1)  # the clamp keeps 0 × -inf out


def _room(hidden: Tensor) -> int:
    return CHUNK * (1 if hidden.is_cpu else 16)


def _chunks(hidden: Tensor, weight: Tensor, bias: Tensor | None, rows: Tensor, temperature: float) -> Any:
    """Yield (span of nodes, span of pairs, their rows within the chunk, log-softmax [chunk, vocabulary])."""
    size = max(1, _room(hidden) // len(weight))
    edges = torch.searchsorted(rows, torch.arange(0, len(hidden) + size, size, device=rows.device)).tolist()
    for index, start in enumerate(range(0, len(hidden), size)):
        nodes, pairs = slice(start, start + size), slice(edges[index], edges[index + 1])
        yield nodes, pairs, rows[pairs] - start, tempered(linear(hidden[nodes], weight, bias), temperature)


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rows: Tensor,
        tokens: Tensor,
        temperature: float,
        with_entropy: bool,
    ) -> tuple[Tensor, Tensor]:
        weight, bias = weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)
        ctx.save_for_backward(hidden, weight, bias, rows, tokens)
        ctx.temperature, ctx.with_entropy = temperature, with_entropy
        chosen, entropy = (torch.zeros(len(x), device=hidden.device) for x in (rows, hidden))
        for nodes, pairs, local, logp in _chunks(hidden, weight, bias, rows, temperature):
            chosen[pairs] = logp[local, tokens[pairs]]
            if with_entropy:
                entropy[nodes] = entropy_of(logp)
        return chosen, entropy

    @staticmethod
    def backward(ctx: Any, d_chosen: Tensor, d_entropy: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, rows, tokens = ctx.saved_tensors
        d_hidden = torch.empty_like(hidden)
        d_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        d_bias = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        for nodes, pairs, local, logp in _chunks(hidden, weight, bias, rows, ctx.temperature):
            # d log p(t) / d logits = onehot(t) - p, and d entropy / d logits = -p (log p + entropy).
            factor = logp.new_zeros(len(logp)).index_add_(0, local, d_chosen[pairs])[:, None]
            if ctx.with_entropy:
                factor = factor + d_entropy[nodes, None] * (logp + entropy_of(logp)[:, None])
            d_logits = logp.exp_().mul_(-factor / ctx.temperature)
            d_logits.index_put_((local, tokens[pairs]), d_chosen[pairs] / ctx.temperature, accumulate=True)
            if d_bias is not None:
                d_bias += d_logits.sum(0)
            d_logits = d_logits.to(weight.dtype)
            d_hidden[nodes] = d_logits @ weight
            if d_weight is not None:  # in slices, or each sum would need two temporaries of the whole head's size
                words = max(1, _room(hidden) // 8 // hidden.shape[1])
                for target, part in zip(d_weight.split(words), d_logits.T.split(words), strict=True):
                    target += part @ hidden[nodes]
        return d_hidden, d_weight, d_bias, None, None, None, None


def log_probs(
    head: Any, hidden: Tensor, rows: Tensor, tokens: Tensor, temperature: float, with_entropy: bool
) -> tuple[Tensor, Tensor]:
    """For each pair, log p(`tokens[i]`) at `hidden[rows[i]]`; and each node's entropy (0 unless asked for).

    hidden is [nodes, size]. rows and tokens are [pairs], with rows in rising order.
    """
    hidden = hidden.to(compute_dtype(head.weight))
    return _Head.apply(hidden, head.weight, head.bias, rows, tokens, temperature, with_entropy)
