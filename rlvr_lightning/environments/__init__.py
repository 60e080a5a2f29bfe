"""Rules, rewards and metrics, in plain Python."""

from rlvr_lightning.environments.base import Environment, Episode, Message, Score, Task, Turn

__all__ = ["Environment", "Episode", "Message", "Score", "Task", "Turn"]
