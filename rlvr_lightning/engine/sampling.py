"""What a sampler is, how a token is drawn, and the plain sampler that the tree's must equal."""

import random
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from transformers import GenerationConfig

from rlvr_lightning.engine.head import tempered
from rlvr_lightning.engine.tree import Ids


class Request(NamedTuple):
    context: Ids
    limit: int  # of new tokens, at least 1
    seed: int


@dataclass
class Sample:
    ids: list[int] = field(default_factory=list)  # with the stop token, if it came to one
    logprobs: list[float] = field(default_factory=list)
    entropy: float = 0.0  # summed


class Sampler(Protocol):
    """All that the rollout needs of an engine. An inference server could stand behind it."""

    computed: int
    """Tokens put through the model so far."""

    def sample(self, requests: Sequence[Request]) -> list[Sample]:
        """One reply to each request. A reply depends on its request alone, up to rounding."""

    def forget(self) -> None:
        """Drop any cache: the episodes are over, and the weights may change."""


def uniforms(seed: int) -> Iterator[float]:
    """A reply's own stream of numbers in (0, 1]. Each picks one token."""
    rng = random.Random(seed)
    while True:
        yield 1 - rng.random()


def pick(logits: Tensor, numbers: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    """Pick a token off each row's cumulative softmax for each of its `numbers`, [rows, draws].

    Returns tokens, log-probabilities and entropies, all [rows, draws]. Temperature 0 is greedy, and measures nothing.
    """
    if temperature == 0:
        zeros = torch.zeros_like(numbers)
        return logits.argmax(-1, keepdim=True).expand_as(numbers), zeros, zeros
    logp = tempered(logits, temperature)
    chances = logp.exp()
    cumulative = chances.cumsum(-1)
    tokens = torch.searchsorted(cumulative, numbers * cumulative[:, -1:]).clamp(max=logits.shape[-1] - 1)
    chosen = logp.gather(1, tokens)
    entropy = -chances.mul_(logp.clamp_(min=-1e4)).sum(-1, keepdim=True)  # the clamp keeps 0 × -inf out
    return tokens, chosen, entropy.expand_as(numbers)


class Draws:
    """Replies in progress."""

    def __init__(self, requests: Sequence[Request], temperature: float, stop_ids: Collection[int]) -> None:
        self.requests, self.temperature, self.stop_ids = requests, temperature, stop_ids
        self.samples = [Sample() for _ in requests]
        self.streams = [uniforms(request.seed) for request in requests]

    def goes_on(self, index: int) -> bool:
        ids = self.samples[index].ids
        return not ids or (len(ids) < self.requests[index].limit and ids[-1] not in self.stop_ids)

    def draw(self, logits: Tensor, members: Sequence[Sequence[int]]) -> None:
        """Add a token to each reply in `members[row]`, drawn from `logits[row]`."""
        width = max(map(len, members))
        numbers = [[next(self.streams[index]) for index in row] + [1.0] * (width - len(row)) for row in members]
        drawn = pick(logits, torch.tensor(numbers, device=logits.device), self.temperature)
        for row in zip(members, *(each.tolist() for each in drawn), strict=True):
            for index, token, logprob, entropy in zip(*row, strict=False):
                sample = self.samples[index]
                sample.ids.append(token)
                if self.temperature:
                    sample.logprobs.append(logprob)
                    sample.entropy += entropy


@dataclass
class PlainSampler:
    """Left-padded batches through the model's own `generate`, so that any architecture works."""

    model: Any
    stop_ids: Collection[int]
    temperature: float
    max_rows: int
    computed: int = 0

    def forget(self) -> None:
        pass

    def sample(self, requests: Sequence[Request]) -> list[Sample]:
        size = min(self.max_rows, 64)  # every row has a whole cache of its own
        return [s for start in range(0, len(requests), size) for s in self._batch(requests[start : start + size])]

    @torch.no_grad()
    def _batch(self, requests: Sequence[Request]) -> list[Sample]:
        width, limit = max(len(r.context) for r in requests), max(r.limit for r in requests)
        positions = getattr(self.model.config, "max_position_embeddings", None)
        if positions and width + limit > positions and len(requests) > 1:  # finished rows would run off the end
            return self._batch(requests[: len(requests) // 2]) + self._batch(requests[len(requests) // 2 :])
        draws, stop = Draws(requests, self.temperature, self.stop_ids), min(self.stop_ids)

        def choose(ids: Tensor, logits: Tensor) -> Tensor:
            live = [[index] if draws.goes_on(index) else [] for index in range(len(requests))]
            if any(live):
                draws.draw(logits, live)
            chosen = [[s.ids[-1] if draws.goes_on(i) else stop] for i, s in enumerate(draws.samples)]
            return torch.full_like(logits, -torch.inf).scatter_(1, ids.new_tensor(chosen), 0.0)

        ids = torch.tensor([(-1,) * (width - len(r.context)) + r.context for r in requests], device=self.model.device)
        own = self.model.generation_config
        try:
            # Otherwise the model's own top-k and penalties fill in whatever we leave unset.
            self.model.generation_config = GenerationConfig(eos_token_id=stop, pad_token_id=stop, use_cache=True)
            output = self.model.generate(
                ids.clamp(min=0),
                attention_mask=(ids >= 0).long(),
                max_new_tokens=limit,
                logits_processor=[choose],
                synced_gpus=False,
            )
        finally:
            self.model.generation_config = own
        self.computed += output[:, :-1].numel()
        return draws.samples
