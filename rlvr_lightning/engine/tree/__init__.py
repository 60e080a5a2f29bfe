"""The token tree: its nodes, the walks that run a model over them, and scoring on it."""

from rlvr_lightning.engine.tree.nodes import Ids, Tree

__all__ = ["Ids", "Tree"]
