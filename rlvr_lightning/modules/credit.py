"""Tools for `advantages` and `token_advantages`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rlvr_lightning.environments import Episode
from rlvr_lightning.errors import UserError, require


def standardized(rewards: Tensor) -> Tensor:
    return (rewards - rewards.mean()) / (rewards.std() + 1e-4)


def rewards_by_turn(episode: Episode, total: float | None = None) -> list[float]:
    """What each turn earned. The rest of `total`, which is by default the episode's reward, falls to the last."""
    rewards = [turn.reward or 0.0 for turn in episode.turns]
    rewards[-1] = (episode.score.reward if total is None else total) - sum(rewards[:-1])
    return rewards


def discounted(rewards: Sequence[float], discount: float) -> list[float]:
    """The return from each place on: a reward counts `discount` times less for each place that it lies ahead."""
    returns = [0.0]
    for reward in reversed(rewards):
        returns.append(reward + discount * returns[-1])
    return returns[:0:-1]


def by_token(episode: Episode, by_turn: Sequence[float] | Tensor) -> Tensor:
    """[turns] -> [reply tokens]: each token gets its turn's number."""
    lengths = torch.tensor([len(turn.ids) for turn in episode.turns])
    return torch.as_tensor(by_turn, dtype=torch.float64).repeat_interleave(lengths)


def checked_advantages(episodes: Sequence[Episode], advantages: Sequence[Tensor]) -> list[Tensor]:
    """What a subclass's `token_advantages` gave, if it has the right shapes."""
    require(
        len(advantages) == len(episodes),
        f"There are {len(advantages)} advantages for {len(episodes)} episodes. Give one list for all groups together.",
    )
    tensors = [torch.as_tensor(each, dtype=torch.float64, device="cpu").detach() for each in advantages]
    for episode, tensor in zip(episodes, tensors, strict=True):
        if tensor.shape not in ((), (episode.num_tokens,)):
            problem = f"An episode of {episode.num_tokens} reply tokens got advantages of shape {list(tensor.shape)}."
            raise UserError(f"{problem} Give one number, or one for each token: `by_token` spreads those of turns.")
    return tensors
