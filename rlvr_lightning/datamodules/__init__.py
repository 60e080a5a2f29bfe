"""Where tasks come from."""

from rlvr_lightning.datamodules.base import EnvironmentDataModule
from rlvr_lightning.datamodules.countdown import CountdownDataModule
from rlvr_lightning.datamodules.tictactoe import TicTacToeDataModule

__all__ = ["CountdownDataModule", "EnvironmentDataModule", "TicTacToeDataModule"]
