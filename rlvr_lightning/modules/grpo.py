"""Group relative policy optimization (Shao et al. 2024, arXiv:2402.03300)."""

from typing import Any

import torch
from torch import Tensor

from rlvr_lightning.environments import Episode
from rlvr_lightning.errors import require
from rlvr_lightning.modules.policy_gradient import PolicyGradient
from rlvr_lightning.modules.tokens import Tokens


def standardized(rewards: Tensor) -> Tensor:
    return (rewards - rewards.mean()) / (rewards.std() + 1e-4)


class GRPO(PolicyGradient):
    """Standardized advantages and a clipped ratio, averaged over each episode and then over episodes.

    Args:
        epsilon: The ratio is clipped to 1 ± this. It matters only with several updates a step.
        epsilon_high: Another width for the upper side.
    """

    def __init__(
        self, model_name_or_path: str, epsilon: float = 0.2, epsilon_high: float | None = None, **kwargs: Any
    ) -> None:
        super().__init__(model_name_or_path, **kwargs)
        self.low = 1 - epsilon
        self.high = 1 + (epsilon if epsilon_high is None else epsilon_high)
        require(self.low <= 1 <= self.high, "--model.epsilon and --model.epsilon_high must be 0 or more.")

    def advantages(self, rewards: Tensor) -> Tensor:
        return standardized(rewards)

    def ratio(self, tokens: Tokens) -> Tensor:
        return tokens.ratio

    def token_loss(self, tokens: Tokens) -> Tensor:
        ratio = self.ratio(tokens)
        return -torch.minimum(ratio * tokens.advantage, ratio.clamp(self.low, self.high) * tokens.advantage)

    def weights(self, episodes: list[Episode]) -> list[float]:
        return [1 / (max(1, episode.num_tokens) * len(episodes)) for episode in episodes]

    def clipped(self, tokens: Tokens) -> Tensor:
        ratio = self.ratio(tokens)
        return (ratio > self.high) & (tokens.advantage > 0) | (ratio < self.low) & (tokens.advantage < 0)
