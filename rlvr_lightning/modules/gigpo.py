"""Group-in-group policy optimization (Feng et al. 2025, arXiv:2505.10978)."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any, Literal

import torch
from torch import Tensor

from rlvr_lightning.arguments import inherited
from rlvr_lightning.environments import Episode
from rlvr_lightning.errors import require
from rlvr_lightning.modules.credit import by_token, discounted, rewards_by_turn
from rlvr_lightning.modules.grpo import GRPO, standardized
from rlvr_lightning.modules.policy_gradient import Group, PolicyGradient


class GiGPO(GRPO):
    """A turn has its episode's advantage, plus one among the group's turns that met the same state.

    The loss is GRPO's, as a mean over all reply tokens.

    Args:
        discount: Of a reward, for each turn that it lies ahead.
        turn_weight: The weight of the second advantage.
        scale_rewards: Divide both advantages by the standard deviation of what they compare.
    """

    def __init__(
        self,
        model_name_or_path: str,
        discount: float = 0.95,
        turn_weight: float = 1.0,
        scale_rewards: bool = False,
        *,  # those of GRPO
        epsilon: float = 0.2,
        epsilon_high: float | None = None,
        group_size: int = 8,
        temperature: float = 1.0,
        beta: float = 0.0,
        entropy_bonus: float = 0.0,
        updates_per_step: int = 1,
        max_lag: int = 0,
        importance_cap: float = 3.0,
        learning_rate: float = 1e-5,
        warmup_steps: int = 0,
        schedule: Literal["constant", "linear", "cosine"] = "constant",
        decay_steps: int = 0,
        final_rate_share: float = 0.1,
        optimizer: str = "torch.optim.AdamW",
        optimizer_args: dict[str, Any] | None = None,
        max_grad_norm: float | None = 1.0,
        micro_batch_tokens: int | None = None,
        max_new_tokens: int = 256,
        max_episode_tokens: int | None = None,
        lora_rank: int = 0,
        lora_alpha: float = 32.0,
        lora_targets: list[str] | str | None = None,
        adapter: str | None = None,
        quantization: Literal["nf4", "int8"] | None = None,
        activation_checkpointing: bool = False,
        sample_batch_size: int = 512,
        token_tree: bool = True,
        trust_remote_code: bool = False,
        sampler: str = "tree",
        cache_gib: float | None = None,
        compile_decoding: bool = False,
        chat_template_kwargs: dict[str, Any] | None = None,
        vllm_servers: list[str] | str | None = None,
        vllm_options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(**inherited(GRPO, locals()))
        require(0 <= discount <= 1, "--model.discount must be from 0 to 1.")
        require(turn_weight >= 0, "--model.turn_weight must be 0 or more.")
        self.discount = discount
        self.turn_weight = turn_weight
        self.scale_rewards = scale_rewards

    def advantages(self, rewards: Tensor) -> Tensor:
        return standardized(rewards) if self.scale_rewards else rewards - rewards.mean()

    def token_advantages(self, groups: list[Group]) -> list[Tensor]:
        of_episodes = super().token_advantages(groups)
        of_turns = [advantages for group in groups for advantages in self.turn_advantages(group)]
        return [whole + self.turn_weight * own for whole, own in zip(of_episodes, of_turns, strict=True)]

    def turn_advantages(self, group: Group) -> list[Tensor]:
        """[reply tokens] for each episode: how its turns' returns compare with others from the same state."""
        environment = self.data.environment.part_for(group[0].task)
        visits: dict[Hashable, dict[tuple[int, int], float]] = defaultdict(dict)
        for place, (episode, total) in enumerate(zip(group, self.rewards(group).tolist(), strict=True)):
            for number, value in enumerate(discounted(rewards_by_turn(episode, total), self.discount)):
                visits[environment.state_of(episode, number)][place, number] = value

        by_turn = [[0.0] * len(episode.turns) for episode in group]
        for returns in visits.values():
            if len(set(returns.values())) > 1:
                advantages = self.advantages(torch.tensor(list(returns.values()), dtype=torch.float64))
                for (place, number), advantage in zip(returns, advantages.tolist(), strict=True):
                    by_turn[place][number] = advantage
        return list(map(by_token, group, by_turn))

    def weights(self, episodes: list[Episode]) -> list[float]:
        return PolicyGradient.weights(self, episodes)
