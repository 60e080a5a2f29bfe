"""The walk that decodes: one new node for each distinct reply in progress.

A reply's context has three parts. The trunk, common to all, is read once. Each distinct prompt's remainder is read once
for all the replies that follow it. The reply itself sits in a lane, which is copied only when replies part ways.
"""

from collections.abc import Hashable, Sequence
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor, nn

from rlvr_lightning.engine.branches import NodeCache, lineage
from rlvr_lightning.engine.tree import ROOT

FIRST_LANE_LENGTH = 32


class Lanes:
    """Starts with one row for each of `paths`, whose nodes are in `cache`. `advance` sets up each forward pass."""

    tokens: Tensor
    depths: Tensor

    def __init__(
        self, cache: NodeCache, paths: Sequence[list[int]], max_rows: int, device: torch.device, keep: bool
    ) -> None:
        self.cache, self.max_rows, self.device, self.keep = cache, max_rows, device, keep
        self.ends = [path[-1] for path in paths]
        self.trunk = sum(1 for _ in takewhile(lambda nodes: len(set(nodes)) == 1, zip(*paths, strict=False)))
        self.width = max(map(len, paths)) - self.trunk
        self.trunk_nodes = self._tensor(paths[0][: self.trunk])
        # Padding repeats a real node: it is masked, but has to be finite.
        self.prompt_nodes = self._tensor(
            [(path[self.trunk :] + path[-1:] * self.width)[: self.width] for path in paths]
        )
        self.prompt_lengths = np.array([len(path) for path in paths])
        self.owners = np.arange(len(paths))  # each row's prompt
        self.length = 0
        self.shared: dict[Hashable, tuple[Tensor, Tensor]] = {}
        self.lanes: dict[Hashable, Tensor] = {}  # [max_rows, heads, room, d]
        self.recent: dict[Hashable, Tensor] = {}  # [rows, taps, c]

    def _tensor(self, values: object) -> Tensor:
        return torch.as_tensor(np.asarray(values, dtype=np.int64), device=self.device)

    def advance(self, sources: list[int], tokens: list[int], nodes: list[int]) -> None:
        """New row i continues old row `sources[i]` with `tokens[i]`. Rows that keep their place cost nothing."""
        if self.length and (moved := [row for row, source in enumerate(sources) if row != source]):
            targets, origins = self._tensor(moved), self._tensor([sources[row] for row in moved])
            for lane in self.lanes.values():
                used = lane[:, :, : self.length]
                used.index_copy_(0, targets, used.index_select(0, origins))
        self.owners = self.owners[sources]
        self.sources, self.tokens, self.nodes = self._tensor(sources), self._tensor(tokens), self._tensor(nodes)
        self.starts, self.position = self._tensor(self.prompt_lengths[self.owners]), self._tensor([self.length])
        self.depths = self.starts + self.position
        self.length += 1
        self.masks: dict[int | None, Tensor] = {}

        # Seat each prompt's rows side by side, to multiply them with its keys at once.
        counts, seats = [0] * len(self.ends), []
        for owner in self.owners:
            seats.append(counts[owner])
            counts[owner] += 1
        self.seats = self._tensor(self.owners * max(counts) + seats)
        self.seated = self.seats.new_zeros(len(counts) * max(counts))
        self.seated[self.seats] = torch.arange(len(seats), device=self.device)

    def _context(self, name: Hashable) -> tuple[Tensor, Tensor]:
        """The trunk [heads, trunk, d] and the prompts [heads, prompts, width, d], gathered once a turn."""
        if name not in self.shared:
            store = self.cache.stores[name]
            self.shared[name] = store[:, self.trunk_nodes], store[:, self.prompt_nodes]
        return self.shared[name]

    def _extend(self, name: Hashable, values: Tensor) -> Tensor:
        """Append values [heads, rows, d] to the lanes, and return them: [rows, heads, length, d]."""
        heads, rows, size = values.shape
        lane = self.lanes.get(name)
        if lane is None or lane.shape[2] < self.length:
            grown = values.new_empty(self.max_rows, heads, max(FIRST_LANE_LENGTH, 2 * (self.length - 1)), size)
            if lane is not None:
                grown[:rows, :, : lane.shape[2]] = lane[:rows]
            lane = self.lanes[name] = grown
        lane[:rows, :, self.length - 1] = values.transpose(0, 1)
        if self.keep:
            self.cache.write(name, self.nodes, values)
        return lane[:rows, :, : self.length]

    def _hidden(self, window: int | None) -> Tensor:
        """[rows, 1, trunk + width + length]: the padding, and whatever has left the window."""
        if window not in self.masks:
            starts = self.starts[:, None]
            before = torch.arange(self.trunk + self.width, device=self.device).expand(len(starts), -1)
            own = starts + torch.arange(self.length, device=self.device)
            hidden = torch.cat([before >= starts, own > starts + self.position], 1)
            if window:
                hidden |= starts + self.position - torch.cat([before, own], 1) >= window
            self.masks[window] = hidden[:, None]
        return self.masks[window]

    def _per_prompt(self, x: Tensor, matrices: Tensor) -> Tensor:
        """x [heads, rows, g, a] times its row's prompt's matrix, of [heads, prompts, a, b] -> [heads, rows, g, b]."""
        heads, _, g, a = x.shape
        seats = len(self.seated)
        product = x.index_select(1, self.seated).view(heads, len(self.ends), seats // len(self.ends) * g, a) @ matrices
        return product.view(heads, seats, g, matrices.shape[-1]).index_select(1, self.seats)

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        (trunk_k, prompt_k), (trunk_v, prompt_v) = self._context((layer, "k")), self._context((layer, "v"))
        own_k, own_v = self._extend((layer, "k"), k), self._extend((layer, "v"), v)
        heads, rows, _ = k.shape
        g = len(q) // heads  # query heads to one key head
        q = (q * scale).unflatten(0, (heads, g)).transpose(1, 2).contiguous()  # [heads, rows, g, d]
        scores = [
            (q.flatten(1, 2) @ trunk_k.mT).unflatten(1, (rows, g)),
            self._per_prompt(q, prompt_k.mT),
            (q.transpose(0, 1) @ own_k.mT).transpose(0, 1),
        ]
        weights = torch.cat(scores, -1).masked_fill_(self._hidden(window), -torch.inf).softmax(-1, dtype=torch.float32)
        on_trunk, on_prompt, on_own = weights.to(v.dtype).split([self.trunk, self.width, self.length], -1)
        output = (on_trunk.flatten(1, 2) @ trunk_v).unflatten(1, (rows, g))
        output += self._per_prompt(on_prompt, prompt_v)
        output += (on_own.transpose(0, 1) @ own_v).transpose(0, 1)
        return output.transpose(0, 1).flatten(1, 2)

    def _prompt_ends(self, name: Hashable, taps: int) -> Tensor:
        """[prompts, taps, c]: the value at each prompt's last nodes."""
        nodes = self._tensor(lineage(self.cache.tree, self.ends, taps))
        return self.cache.stores[name][0, nodes.clamp(min=0)].masked_fill((nodes == ROOT)[..., None], 0)

    def recall(self, layer: nn.Module, x: Tensor, taps: int) -> Tensor:
        name = (layer, "x")
        if name not in self.recent:
            self.recent[name] = self._prompt_ends(name, taps)
        if self.keep:
            self.cache.write(name, self.nodes, x[None])
        self.recent[name] = torch.cat([self.recent[name][self.sources, 1:], x[:, None]], 1)
        return self.recent[name]
