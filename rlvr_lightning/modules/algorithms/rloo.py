"""REINFORCE leave-one-out (Ahmadian et al. 2024, arXiv:2402.14740)."""

from torch import Tensor

from rlvr_lightning.environments import Episode
from rlvr_lightning.modules.policy_gradient import PolicyGradient


class RLOO(PolicyGradient):
    """An episode is one action, and its baseline is the mean reward of the others in its group."""

    def advantages(self, rewards: Tensor) -> Tensor:
        return rewards - (rewards.sum() - rewards) / (len(rewards) - 1)

    def weights(self, episodes: list[Episode]) -> list[float]:
        return [1 / len(episodes)] * len(episodes)
