"""Rules, rewards and metrics, in plain Python."""

from rlvr_lightning.environments.base import Environment, Episode, Message, Score, Task, Turn
from rlvr_lightning.environments.countdown import Countdown
from rlvr_lightning.environments.tags import last_block
from rlvr_lightning.environments.tictactoe import TicTacToe
from rlvr_lightning.environments.worked import WorkedCountdown

__all__ = [
    "Countdown",
    "Environment",
    "Episode",
    "Message",
    "Score",
    "Task",
    "TicTacToe",
    "Turn",
    "WorkedCountdown",
    "last_block",
]
