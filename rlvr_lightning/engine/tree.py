"""The token tree: sequences that begin alike share nodes."""

from collections.abc import Sequence

Ids = tuple[int, ...]
ROOT = -1


class Tree:
    """Nodes are numbered as they are added, so a parent's number is below its children's."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.depths: list[int] = []
        self._children: dict[tuple[int, int], int] = {}

    def __len__(self) -> int:
        return len(self.tokens)

    def child(self, parent: int, token: int) -> int:
        """The node for `token` under `parent`, added if it is new."""
        node = self._children.setdefault((parent, token), len(self.tokens))
        if node == len(self.tokens):
            self.tokens.append(token)
            self.parents.append(parent)
            self.depths.append(0 if parent == ROOT else self.depths[parent] + 1)
        return node

    def find(self, ids: Sequence[int]) -> list[int]:
        """The nodes of the longest beginning of `ids` that is in the tree."""
        path, node, children = [], ROOT, self._children
        for token in ids:
            if (node := children.get((node, token), ROOT)) == ROOT:
                break
            path.append(node)
        return path

    def add(self, ids: Sequence[int]) -> tuple[list[int], int]:
        """Add a sequence. Returns its nodes, and how many of them were there before."""
        path = self.find(ids)
        known = len(path)
        for token in ids[known:]:
            path.append(self.child(path[-1] if path else ROOT, token))
        return path, known
