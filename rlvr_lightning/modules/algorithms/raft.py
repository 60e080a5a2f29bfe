"""Reward-ranked fine-tuning (Dong et al. 2023, arXiv:2304.06767)."""

import torch
from torch import Tensor

from rlvr_lightning.environments import Episode, Task
from rlvr_lightning.modules.policy_gradient import Group, PolicyGradient


class RAFT(PolicyGradient):
    """Trains on the best episode of each group, and on no other.

    A reply that is best for a tenth of the tasks keeps about a tenth of the probability, where a loss that maximises
    the mean reward drives it out. The rest of a group costs only its sampling, so groups can be large.
    """

    def sample_groups(self, tasks: list[Task], draw: int = 0) -> list[Group]:
        # Ties go to the likeliest episode, so that the policy settles on one wording and shares more tokens.
        return [sorted(group, key=_surprise) for group in super().sample_groups(tasks, draw)]

    def advantages(self, rewards: Tensor) -> Tensor:
        return (torch.arange(len(rewards)) == rewards.argmax()).to(rewards.dtype)

    def weights(self, episodes: list[Episode]) -> list[float]:
        return [self.group_size / len(episodes)] * len(episodes)


def _surprise(episode: Episode) -> float:
    return -sum(sum(turn.logprobs) for turn in episode.turns)
