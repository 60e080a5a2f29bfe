"""Credit for each turn: what followed it, less the group's mean for the turn of that number."""

from statistics import fmean

from rlvr_lightning.modules import GRPO, by_token, discounted, rewards_by_turn


class TurnCredit(GRPO):
    def token_advantages(self, groups):
        advantages = []
        for group in groups:
            returns = [discounted(rewards_by_turn(episode), 0.9) for episode in group]
            for episode, own in zip(group, returns, strict=True):
                means = [fmean(each[turn] for each in returns if turn < len(each)) for turn in range(len(own))]
                advantages.append(by_token(episode, own) - by_token(episode, means))
        return advantages
