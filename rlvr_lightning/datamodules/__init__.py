"""Where tasks come from."""

from rlvr_lightning.datamodules.base import EnvironmentDataModule
from rlvr_lightning.datamodules.conversation import ConversationDataModule
from rlvr_lightning.datamodules.countdown import CountdownDataModule
from rlvr_lightning.datamodules.gym import ReasoningGymDataModule
from rlvr_lightning.datamodules.prompt import PromptDataModule
from rlvr_lightning.datamodules.tictactoe import TicTacToeDataModule

__all__ = [
    "ConversationDataModule",
    "CountdownDataModule",
    "EnvironmentDataModule",
    "PromptDataModule",
    "ReasoningGymDataModule",
    "TicTacToeDataModule",
]
