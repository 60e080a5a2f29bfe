"""Where tasks come from."""

from rlvr_lightning.datamodules.base import EnvironmentDataModule
from rlvr_lightning.datamodules.countdown import CountdownDataModule

__all__ = ["CountdownDataModule", "EnvironmentDataModule"]
