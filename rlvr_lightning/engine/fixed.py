"""Decoding for a device that is bound by its launches: the same operations on the same shapes at each position.

Prompts are still computed once, on the tree. Each reply then has a row of its own and keeps it to the end,
since a spare row costs such a device less than telling the host about every token.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from rlvr_lightning.engine.branches import NodeCache
from rlvr_lightning.engine.lanes import FIRST_LANE_LENGTH, Lanes
from rlvr_lightning.engine.sampling import Request, Sample, pick, uniforms
from rlvr_lightning.engine.tree_sampler import TreeSampler
from rlvr_lightning.engine.walk import hidden_states

CHECK_EVERY = 8  # positions between asking the device whether all replies have ended


class FixedLanes(Lanes):
    """Lanes whose position lives on the device. Shapes change only when `length`, their room, is doubled."""

    def __init__(
        self, cache: NodeCache, paths: list[list[int]], owners: list[int], device: torch.device, keep: bool
    ) -> None:
        super().__init__(cache, paths, len(owners), device, keep)
        self.advance(owners, [0] * len(owners), [])
        self.length, self.position = FIRST_LANE_LENGTH, self._tensor([0])

    def _extend(self, name: Hashable, values: Tensor) -> Tensor:
        lane = self.lanes.get(name)
        if lane is None or lane.shape[2] < self.length:
            grown = values.new_zeros(self.max_rows, len(values), self.length, values.shape[2])
            if lane is not None:
                grown[:, :, : lane.shape[2]] = lane
            lane = self.lanes[name] = grown
        return lane.index_copy_(2, self.position, values.transpose(0, 1)[:, :, None])

    def recall(self, layer: nn.Module, x: Tensor, taps: int) -> Tensor:
        name = (layer, "x")
        if name not in self.recent:
            self.recent[name] = self._prompt_ends(name, taps)[self.sources]
        if self.keep:
            self._extend(name, x[None])
        return self.recent[name].copy_(torch.cat([self.recent[name][:, 1:], x[:, None]], 1))

    def store(self, samples: list[Sample]) -> None:
        """Add the replies to the tree and its cache, for later turns."""
        tree, places = self.cache.tree, {}
        for row, sample in enumerate(samples):
            node = self.ends[self.owners[row]]
            for position, token in enumerate(sample.ids[:-1]):
                node = tree.child(node, token)
                places[node] = node, row, position
        if places:
            nodes, rows, positions = self._tensor(list(places.values())).T
            for name, lane in self.lanes.items():
                self.cache.write(name, nodes, lane[rows, :, positions].transpose(0, 1))


class Decoder:
    """All of a wave's state is in tensors that are written in place, so that `step` could be captured and replayed."""

    def __init__(self, model: Any, lanes: FixedLanes, requests: list[Request], temperature: float) -> None:
        self.model, self.lanes, self.temperature = model, lanes, temperature
        limit = max(request.limit for request in requests)
        streams = [uniforms(request.seed) for request in requests]
        self.uniforms = torch.tensor([[next(s) for _ in range(limit)] for s in streams], device=lanes.device)
        self.ids = torch.zeros_like(self.uniforms, dtype=torch.long)  # [rows, limit], like the next two
        self.logprobs, self.entropies = torch.zeros_like(self.uniforms), torch.zeros_like(self.uniforms)
        self.limits = self.ids.new_tensor([request.limit for request in requests])

    def draw(self, hidden: Tensor) -> None:
        logits, position = self.model.get_output_embeddings()(hidden), self.lanes.position
        drawn = pick(logits, self.uniforms.index_select(1, position), self.temperature)
        for record, column in zip((self.ids, self.logprobs, self.entropies), drawn, strict=True):
            record.index_copy_(1, position, column)

    def step(self) -> None:
        """Put the latest tokens through the model, and draw the next."""
        lanes = self.lanes
        lanes.tokens, lanes.masks = self.ids.index_select(1, lanes.position)[:, 0], {}
        lanes.depths = lanes.starts + lanes.position.minimum(self.limits - 1)  # an ended row must not run off the end
        hidden = hidden_states(self.model, lanes)
        lanes.position.add_(1)
        self.draw(hidden)

    def lengths(self, stop_ids: Tensor) -> Tensor:
        """[rows]: each reply's length, or its limit if it has not stopped yet."""
        places = torch.arange(self.ids.shape[1], device=self.ids.device)
        stops = torch.isin(self.ids, stop_ids) & (places <= self.lanes.position)
        return torch.where(stops, places + 1, len(places)).amin(1).minimum(self.limits)


class FixedSampler(TreeSampler):
    def _decode(self, requests: list[Request], owners: list[int], paths: list[list[int]], ends: Tensor) -> list[Sample]:
        lanes = FixedLanes(self.cache, paths, owners, self.model.device, self.keep)
        decoder = Decoder(self.model, lanes, requests, self.temperature)
        stop_ids = decoder.ids.new_tensor(sorted(self.stop_ids))
        decoder.draw(ends[lanes.sources])
        for drawn in range(1, decoder.ids.shape[1]):
            if drawn % CHECK_EVERY == 0 and decoder.lengths(stop_ids).max() <= drawn:
                break
            if drawn > lanes.length:
                lanes.length *= 2
            decoder.step()
            self.computed += len(requests)
        records = decoder.lengths(stop_ids), decoder.ids, decoder.logprobs, decoder.entropies
        samples = [
            Sample(ids[:n], logprobs[:n], sum(entropies[:n])) if self.temperature else Sample(ids[:n])
            for n, ids, logprobs, entropies in zip(*(record.tolist() for record in records), strict=True)
        ]
        if self.keep:
            lanes.store(samples)
        return samples
