"""What a loss is computed from."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlvr_lightning.engine.scoring import Batch

MAX_LOG_RATIO = 20.0  # keeps exp() and its gradient finite


@dataclass
class Tokens:
    """The reply tokens of a micro-batch, an episode to a row. All are [episodes, tokens] but `advantage`."""

    logp: Tensor  # log π at the sampling temperature; it carries the gradient
    old_logp: Tensor  # as of the step's first update
    advantage: Tensor  # [episodes, 1]
    mask: Tensor  # False on padding

    @property
    def log_ratio(self) -> Tensor:
        return (self.logp - self.old_logp).clamp(max=MAX_LOG_RATIO)

    @property
    def ratio(self) -> Tensor:
        return self.log_ratio.exp()


@dataclass
class MicroBatch:
    """Whole episodes for one backward pass, and what stays the same over a step's updates."""

    episodes: Batch
    advantage: Tensor  # [episodes, 1]
    weight: Tensor  # [episodes, 1]
    mask: Tensor  # [episodes, tokens], like the rest
    sampled_logp: Tensor
    old_logp: Tensor | None = None
    reference_logp: Tensor | None = None

    def rows(self, flat: Tensor) -> Tensor:
        """[reply tokens] -> [episodes, tokens], padded with zeros."""
        return torch.zeros_like(self.mask, dtype=flat.dtype).masked_scatter(self.mask, flat)


def k3(logp: Tensor, reference_logp: Tensor) -> Tensor:
    """An estimate of KL(π ‖ π_ref) that is never negative."""
    gap = (reference_logp - logp).clamp(max=MAX_LOG_RATIO)
    return gap.expm1() - gap
