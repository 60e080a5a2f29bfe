"""Maximum likelihood reinforcement learning (Tajwar et al. 2026, arXiv:2602.02710)."""

from torch import Tensor

from rlvr_lightning.errors import require
from rlvr_lightning.modules.policy_gradient import Group, PolicyGradient


class MaxRL(PolicyGradient):
    """Divides advantages by the group's mean reward, so that a rare success counts for more."""

    def rewards(self, group: Group) -> Tensor:
        rewards = super().rewards(group)
        require(
            rewards.min() >= 0,
            f"MaxRL divides by the mean reward, and task {group[0].task.get('id')} earned {rewards.min():g}. "
            "Give rewards of 0 or more, or choose another algorithm.",
        )
        return rewards

    def advantages(self, rewards: Tensor) -> Tensor:
        return (rewards - rewards.mean()) / rewards.mean()  # rewards that differ have a mean above 0
