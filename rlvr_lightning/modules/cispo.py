"""Clipped importance-sampling policy optimization (MiniMax 2025, arXiv:2506.13585)."""

from typing import Any, Literal

from torch import Tensor

from rlvr_lightning.arguments import inherited
from rlvr_lightning.errors import require
from rlvr_lightning.modules.grpo import standardized
from rlvr_lightning.modules.policy_gradient import PolicyGradient
from rlvr_lightning.modules.tokens import Tokens


class CISPO(PolicyGradient):
    """Caps a token's weight but never drops its gradient. The loss is a mean over all reply tokens.

    Args:
        cap: The largest ratio that a token is weighted by.
        scale_rewards: Divide advantages by the group's standard deviation.
    """

    def __init__(
        self,
        model_name_or_path: str,
        cap: float = 5.0,
        scale_rewards: bool = True,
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
        **kwargs: Any,  # for a further base, as in `class Mine(CISPO, DAPO)`
    ) -> None:
        super().__init__(**inherited(PolicyGradient, locals()), **kwargs)
        require(cap >= 1, "--model.cap is the largest ratio itself, so it must be at least 1.")
        self.cap = cap
        self.scale_rewards = scale_rewards

    def advantages(self, rewards: Tensor) -> Tensor:
        return standardized(rewards) if self.scale_rewards else super().advantages(rewards)

    def token_loss(self, tokens: Tokens) -> Tensor:
        return -tokens.ratio.detach().clamp(max=self.cap) * tokens.advantage * tokens.logp

    def clipped(self, tokens: Tokens) -> Tensor:
        return tokens.ratio > self.cap
