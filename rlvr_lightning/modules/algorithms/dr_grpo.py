"""GRPO without its length and difficulty biases (Liu et al. 2025, arXiv:2503.20783)."""

from torch import Tensor

from rlvr_lightning.environments import Episode
from rlvr_lightning.modules.algorithms.grpo import GRPO


class DrGRPO(GRPO):
    """GRPO's clipped loss, with advantages that are not scaled and a constant divisor."""

    def advantages(self, rewards: Tensor) -> Tensor:
        return rewards - rewards.mean()

    def weights(self, episodes: list[Episode]) -> list[float]:
        return [1 / (len(episodes) * self.max_new_tokens)] * len(episodes)
