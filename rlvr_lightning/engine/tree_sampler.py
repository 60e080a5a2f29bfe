"""Sampling on the token tree: replies that agree so far share one row, and draw independently from it."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from rlvr_lightning.engine.branches import Branch, Branches, NodeCache
from rlvr_lightning.engine.lanes import Lanes
from rlvr_lightning.engine.sampling import Draws, Request, Sample
from rlvr_lightning.engine.tree import Ids, Tree
from rlvr_lightning.engine.walk import hidden_states

PREFILL_TOKENS = 2048


class TreeSampler:
    """With `keep`, prompts and replies stay cached for later turns, until `forget`."""

    def __init__(self, model: Any, stop_ids: Collection[int], temperature: float, max_rows: int, keep: bool) -> None:
        self.model, self.stop_ids, self.temperature = model, stop_ids, temperature
        self.max_rows, self.keep, self.computed = max_rows, keep, 0
        self.forget()

    def forget(self) -> None:
        self.tree = Tree()
        self.cache = NodeCache(self.tree)

    @torch.inference_mode()
    def sample(self, requests: Sequence[Request]) -> list[Sample]:
        order = sorted(range(len(requests)), key=lambda index: requests[index].context)
        samples: dict[int, Sample] = {}
        for start in range(0, len(order), self.max_rows):
            wave = order[start : start + self.max_rows]
            samples.update(zip(wave, self._wave([requests[index] for index in wave]), strict=True))
            if not self.keep:
                self.forget()
        return [samples[index] for index in range(len(requests))]

    def _wave(self, requests: list[Request]) -> list[Sample]:
        contexts: dict[Ids, int] = {}
        owners = [contexts.setdefault(request.context, len(contexts)) for request in requests]
        return self._decode(requests, owners, *self._prefill(list(contexts)))

    def _decode(self, requests: list[Request], owners: list[int], paths: list[list[int]], ends: Tensor) -> list[Sample]:
        """Request i follows `paths[owners[i]]`, whose last hidden state is in `ends`."""
        lanes = Lanes(self.cache, paths, len(requests), self.model.device, self.keep)
        draws, head = Draws(requests, self.temperature, self.stop_ids), self.model.get_output_embeddings()
        members: list[list[int]] = [[] for _ in paths]
        for index, owner in enumerate(owners):
            members[owner].append(index)
        hidden, nodes = ends, [path[-1] for path in paths]
        while True:
            draws.draw(head(hidden), members)
            forks: dict[tuple[int, int], list[int]] = defaultdict(list)  # (row, token) -> replies
            for row, indices in enumerate(members):
                for index in filter(draws.goes_on, indices):
                    forks[row, draws.samples[index].ids[-1]].append(index)
            if not forks:
                return draws.samples
            rows = _arrange(list(forks))
            members, nodes = [forks[row] for row in rows], [self.tree.child(nodes[row], token) for row, token in rows]
            lanes.advance([row for row, _ in rows], [token for _, token in rows], nodes)
            hidden = hidden_states(self.model, lanes)
            self.computed += len(rows)

    def _prefill(self, contexts: list[Ids]) -> tuple[list[list[int]], Tensor]:
        """Cache what is new in `contexts`. Returns their paths, and the hidden states at their ends."""
        added = [self.tree.add(context) for context in contexts]
        ends: list[Tensor] = []
        branches: list[Branch] = []
        lasts: list[int] = []
        size = 0
        for index, (path, known) in enumerate(added):
            # Hidden states are not cached, so a context that is wholly known has its last node computed again.
            branches.append(Branch(path, min(known, len(path) - 1)))
            size += len(path) - branches[-1].start
            lasts.append(size - 1)
            if size >= PREFILL_TOKENS or index == len(added) - 1:
                ends.append(
                    hidden_states(self.model, Branches(self.tree, branches, self.model.device, self.cache))[lasts]
                )
                self.computed += size
                branches, lasts, size = [], [], 0
        return [path for path, _ in added], torch.cat(ends)


def _arrange(forks: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Order (old row, token) pairs so that as many as possible keep their row, and their lane with it."""
    staying = {fork[0]: fork for fork in forks if fork[0] < len(forks)}
    moving = (fork for fork in forks if staying.get(fork[0]) != fork)
    return [staying.get(row) or next(moving) for row in range(len(forks))]
