"""Where tasks come from."""

from rlvr_lightning.datamodules.base import EnvironmentDataModule

__all__ = ["EnvironmentDataModule"]
