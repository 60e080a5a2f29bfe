"""Countdown: reach a target with the given numbers."""

from rlvr_lightning.environments.countdown.environment import SYSTEM_PROMPT, TIER_SHARES, Countdown
from rlvr_lightning.environments.countdown.worked import WorkedCountdown

__all__ = ["SYSTEM_PROMPT", "TIER_SHARES", "Countdown", "WorkedCountdown"]
