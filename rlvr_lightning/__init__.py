"""Reinforcement learning with verifiable rewards for language models, on PyTorch Lightning."""

from rlvr_lightning.errors import UserError

__version__ = "0.1.0"
__all__ = ["UserError", "__version__"]
