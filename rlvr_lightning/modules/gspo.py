"""Group sequence policy optimization (Zheng et al. 2025, arXiv:2507.18071)."""

from typing import Any, Literal

from torch import Tensor

from rlvr_lightning.arguments import inherited
from rlvr_lightning.modules.grpo import GRPO
from rlvr_lightning.modules.tokens import Tokens


class GSPO(GRPO):
    """GRPO on one ratio for each episode: the geometric mean of its tokens' ratios.

    Args:
        epsilon: The episode's ratio is clipped below at 1 − this. It matters only with several updates a step.
        epsilon_high: And above at 1 + this.
    """

    def __init__(
        self,
        model_name_or_path: str,
        epsilon: float = 3e-4,
        epsilon_high: float | None = 4e-4,
        *,  # those of GRPO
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
        **kwargs: Any,  # for a further base, as in `class Mine(GSPO, DAPO)`
    ) -> None:
        super().__init__(**inherited(GRPO, locals()), **kwargs)

    def ratio(self, tokens: Tokens) -> Tensor:
        # Every token carries its episode's loss, so GRPO's mean over the episode counts that loss once.
        mean = (tokens.log_ratio * tokens.mask).sum(1, keepdim=True) / tokens.mask.sum(1, keepdim=True)
        return mean.exp().expand_as(tokens.logp)
