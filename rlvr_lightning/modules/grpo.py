"""Group relative policy optimization (Shao et al. 2024, arXiv:2402.03300)."""

from typing import Any, Literal

import torch
from torch import Tensor

from rlvr_lightning.arguments import inherited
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
        self,
        model_name_or_path: str,
        epsilon: float = 0.2,
        epsilon_high: float | None = None,
        *,  # those of PolicyGradient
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
        super().__init__(**inherited(PolicyGradient, locals()))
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
