"""A causal language model that samples and scores on the token tree, where a probe shows that it can."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn

from rlvr_lightning.engine import walk
from rlvr_lightning.engine.fixed import FixedSampler
from rlvr_lightning.engine.linear import ready_to_sample
from rlvr_lightning.engine.sampling import PlainSampler, Request, Sampler
from rlvr_lightning.engine.scoring import Span, Trace, plain_log_probs, tree_log_probs
from rlvr_lightning.engine.tree_sampler import TreeSampler
from rlvr_lightning.errors import brief, log


class Policy(nn.Module):
    """Wraps a transformers model, or a peft model around one."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.on_tree = False
        self.tree_sampler = TreeSampler
        for weight in self.parameters():
            # Weights mapped from a file can be misaligned. The CPU then rounds otherwise than after a resume.
            if weight.requires_grad and weight.data_ptr() % 64:
                weight.data = weight.data.clone()
        self.eval()

    @property
    def network(self) -> Any:
        """The transformers model, with any adapters in its layers."""
        return self.model.get_base_model() if hasattr(self.model, "peft_config") else self.model

    def train(self, mode: bool = True) -> Self:
        # Dropout would make the update's probabilities differ from those that were sampled from.
        return super().train(False)

    def forward(
        self, traces: Sequence[Trace], temperature: float = 1.0, entropy: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Log-probabilities and entropies (0 unless asked for) of all reply tokens, in order: [tokens] each."""
        with _fresh_casts():
            return (tree_log_probs if self.on_tree else plain_log_probs)(self.network, traces, temperature, entropy)

    @contextmanager
    def sampler(self, stop_ids: Collection[int], temperature: float, max_rows: int, keep: bool) -> Iterator[Sampler]:
        with _fresh_casts():
            if self.on_tree:
                with ready_to_sample(self.network):
                    yield self.tree_sampler(self.network, stop_ids, temperature, max_rows, keep)
            else:
                yield PlainSampler(self.network, stop_ids, temperature, max_rows)

    def use_tree(self, fixed_shapes: bool | None = None) -> None:
        """Switch to the tree if it gives what the plain path gives on a small probe. Otherwise say why not.

        `fixed_shapes` chooses how to decode. By default, a GPU does so with fixed shapes.
        """
        name = type(self.network).__name__
        if problem := self._problem(TreeSampler):
            log.warning(f"{name} takes the slower, plain path, since the token tree does not fit it: {problem}")
            return
        self.on_tree = True
        if self.network.device.type == "cuda" if fixed_shapes is None else fixed_shapes:
            if problem := self._problem(FixedSampler):
                log.warning(f"{name} cannot decode with fixed shapes, so sampling may be slower: {problem}")
            else:
                self.tree_sampler = FixedSampler

    def _problem(self, sampler: type[TreeSampler]) -> str | None:
        try:
            walk.prepare(self.network)
            self._probe(sampler)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # an unknown architecture can fail in any way
            return brief(error) or type(error).__name__
        return None

    @torch.no_grad()
    def _probe(self, sampler: type[TreeSampler]) -> None:
        model = self.network
        head = model.get_output_embeddings()
        if type(head) is not nn.Linear:
            raise walk.Unsupported("its output head is not a plain linear layer")
        ids = tuple((7 * i + 11) % head.out_features for i in range(12))
        requests = [Request(context, 3, seed) for seed, context in enumerate([ids[:6], ids[:6], ids[:3] + ids[7:]])]
        with ready_to_sample(model):
            samples = sampler(model, (), 1.0, len(requests), keep=False).sample(requests)
        traces = [[Span(request.context, tuple(s.ids))] for request, s in zip(requests, samples, strict=True)]
        plain, tree = (path(model, traces, 1.0, False)[0] for path in (plain_log_probs, tree_log_probs))
        sampled = plain.new_tensor([logprob for sample in samples for logprob in sample.logprobs])
        gaps = torch.stack([tree - plain, sampled - plain]).abs()
        # Narrow formats round differently on the two paths. The probe has to catch wrong neighbours, not that.
        exact = all(p.dtype == torch.float32 for p in model.parameters())
        if not (gap := float(gaps.max() if exact else gaps.mean())) < (2e-3 if exact else 0.15):
            raise walk.Unsupported(f"log-probabilities differ by {gap:.2g}")


@contextmanager
def _fresh_casts() -> Iterator[None]:
    """Autocast keeps its casts of the weights: stale after an update, and cut off from the graph after `no_grad`."""
    torch.clear_autocast_cache()
    try:
        yield
    finally:
        torch.clear_autocast_cache()
