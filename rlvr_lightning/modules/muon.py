"""torch's Muon takes only hidden matrices. AdamW trains the rest of the model, at the same rate."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer


def embeddings(model: Any) -> list[Tensor]:
    """The tables at a model's two ends, whose rows stand each for itself."""
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Embedding)]
    return [weight for layer in (*layers, model.get_output_embeddings()) for weight in layer.parameters()]


class MuonAndAdamW(Optimizer):
    """One optimizer to Lightning and to checkpoints, with a parameter group for each of the two."""

    def __init__(self, parameters: Sequence[Tensor], tables: Sequence[Tensor], lr: float, **arguments: Any) -> None:
        matrices = dict.fromkeys(p for p in parameters if p.ndim == 2 and not any(p is table for table in tables))
        arguments = {"weight_decay": 0.0, "adjust_lr_fn": "match_rms_adamw", **arguments}
        self.parts: list[Optimizer] = [torch.optim.Muon(list(matrices), lr, **arguments)]
        if others := [parameter for parameter in parameters if parameter not in matrices]:
            shared = {name: arguments[name] for name in ("weight_decay", "eps") if name in arguments}
            self.parts.append(torch.optim.AdamW(others, lr, fused=True, **shared))
        super().__init__([part.param_groups[0] for part in self.parts], {})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for part, group in zip(self.parts, self.param_groups, strict=True):
            # loading a checkpoint replaces both
            part.state = self.state
            part.param_groups = [group]
            part.step()
        return loss
