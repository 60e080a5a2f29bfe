"""A new algorithm: GRPO on the rewards' ranks, so that one huge reward cannot drown the rest."""

from rlvr_lightning.modules import GRPO


class RankedGRPO(GRPO):
    def advantages(self, rewards):
        """[group size] -> [group size]: the share of the others that an episode beats, less the share that beat it."""
        return (rewards[:, None] - rewards).sign().sum(1) / (len(rewards) - 1)
