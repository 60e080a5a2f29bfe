"""Rules, rewards and metrics, in plain Python."""

from rlvr_lightning.environments.base import Environment, Episode, Message, Score, Task, Turn
from rlvr_lightning.environments.countdown.environment import Countdown
from rlvr_lightning.environments.countdown.worked import WorkedCountdown
from rlvr_lightning.environments.tags import last_block
from rlvr_lightning.environments.tictactoe.environment import TicTacToe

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
