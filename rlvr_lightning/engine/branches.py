"""The walk over many known tokens at once: prompts before sampling, and whole episodes in the update."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from rlvr_lightning.engine.tree import ROOT, Tree


class Branch(NamedTuple):
    """Compute the nodes `path[start:]`. The earlier ones belong to an earlier branch, or are in the cache."""

    path: Sequence[int]
    start: int


class NodeCache:
    """What each layer remembers of each node, as tensors [heads, nodes, d] that grow by doubling."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.stores: dict[Hashable, Tensor] = {}

    def write(self, name: Hashable, nodes: Tensor, values: Tensor) -> Tensor:
        store = self.stores.get(name)
        if store is None or store.shape[1] < len(self.tree):
            size = len(self.tree) if store is None else max(len(self.tree), 2 * store.shape[1])
            grown = values.new_empty(values.shape[0], size, values.shape[2])
            if store is not None:
                grown[:, : store.shape[1]] = store
            store = self.stores[name] = grown
        return store.index_copy_(1, nodes, values)


class Branches:
    """Queries go in blocks, and a block sees only its own nodes' ancestors, so cost is linear in the tree's size.

    Without a cache the branches must cover the whole tree, in the order of its nodes.
    """

    def __init__(
        self, tree: Tree, branches: Sequence[Branch], device: torch.device, cache: NodeCache | None = None
    ) -> None:
        self.tree, self.cache, self.device = tree, cache, device
        self._nodes = [node for path, start in branches for node in path[start:]]
        self.nodes = self._tensor(self._nodes)
        self.tokens = self._tensor([tree.tokens[node] for node in self._nodes])
        self.depths = self._tensor([tree.depths[node] for node in self._nodes])
        # Blocks grow with depth, so that gathering their ancestors stays a fixed multiple of the nodes.
        size = max(128 if device.type == "cpu" else 1024, max(len(path) for path, _ in branches) // 4)
        blocks = [_sight(block) for block in _blocks(branches, size)]
        self.keys = self._tensor(np.concatenate([keys for keys, _ in blocks]))
        self.distances = [distance for _, distance in blocks]
        self._masks: dict[int | None, list[Tensor]] = {}
        self._lineage: Tensor | None = None

    def _tensor(self, values: Sequence[int] | np.ndarray) -> Tensor:
        return torch.as_tensor(np.asarray(values, dtype=np.int64), device=self.device)

    def _gather(self, name: Hashable, values: Tensor, nodes: Tensor) -> Tensor:
        store = values if self.cache is None else self.cache.write(name, self.nodes, values)
        return store.index_select(1, nodes)

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        if window not in self._masks:
            seen = [(d >= 0) & (d < window) if window else d >= 0 for d in self.distances]
            biases = [np.where(each, np.float32(0), np.float32(-np.inf)) for each in seen]
            self._masks[window] = [torch.as_tensor(bias, device=self.device, dtype=q.dtype) for bias in biases]
        masks = self._masks[window]
        rows, columns = zip(*(mask.shape for mask in masks), strict=True)
        k, v = self._gather((layer, "k"), k, self.keys), self._gather((layer, "v"), v, self.keys)
        if self.device.type != "cpu":  # only the CPU's fused kernel takes a mask together with grouped heads
            k, v = (x.repeat_interleave(len(q) // len(x), dim=0) for x in (k, v))
        outputs = [
            scaled_dot_product_attention(
                query[None], key[None], value[None], mask, scale=scale, enable_gqa=len(key) < len(query)
            )[0].transpose(0, 1)
            for query, key, value, mask in zip(
                q.split(rows, 1), k.split(columns, 1), v.split(columns, 1), masks, strict=True
            )
        ]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def recall(self, layer: nn.Module, x: Tensor, taps: int) -> Tensor:
        if self._lineage is None:
            self._lineage = self._tensor(lineage(self.tree, self._nodes, taps))
        found = self._gather((layer, "x"), x[None], self._lineage.clamp(min=0).flatten())[0]
        return found.view(len(x), taps, -1).masked_fill((self._lineage == ROOT)[..., None], 0)


def lineage(tree: Tree, nodes: list[int], taps: int) -> np.ndarray:
    """[nodes, taps]: each node after its nearest ancestors, with ROOT where there are too few."""
    columns = [nodes]
    while len(columns) < taps:
        columns.insert(0, [ROOT if node == ROOT else tree.parents[node] for node in columns[0]])
    return np.array(columns).T


def _blocks(branches: Sequence[Branch], size: int) -> list[list[Branch]]:
    """Pack branches into blocks of `size` nodes, cutting them where a block fills."""
    blocks: list[list[Branch]] = []
    room = 0
    for path, start in branches:
        while start < len(path):
            if room == 0:
                blocks.append([])
                room = size
            end = min(len(path), start + room)
            blocks[-1].append(Branch(path[:end], start))
            room, start = room - (end - start), end
    return blocks


def _sight(block: list[Branch]) -> tuple[np.ndarray, np.ndarray]:
    """The nodes that a block attends to, and [queries, those]: how far above the query each is, or below 0."""
    keys = np.unique(np.concatenate([path for path, _ in block]))
    distance = np.full((sum(len(path) - start for path, start in block), len(keys)), -1, dtype=np.int32)
    row = 0
    for path, start in block:
        depths = np.arange(len(path))
        distance[row : row + len(path) - start, np.searchsorted(keys, path)] = depths[start:, None] - depths
        row += len(path) - start
    return keys, distance
