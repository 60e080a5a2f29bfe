"""Reinforcement learning with verifiable rewards for language models, on PyTorch Lightning."""

import sys

from rlvr_lightning.errors import UserError
from rlvr_lightning.moved import OldNames

__version__ = "0.1.0"
__all__ = ["UserError", "__version__"]

sys.meta_path.append(OldNames())
