"""Group relative policy optimization (Shao et al. 2024, arXiv:2402.03300)."""

from torch import Tensor

from rlvr_lightning.environments import Episode
from rlvr_lightning.modules.algorithms.clipped import Clipped
from rlvr_lightning.modules.credit import standardized


class GRPO(Clipped):
    """Standardized advantages and a clipped ratio, averaged over each episode and then over episodes."""

    def advantages(self, rewards: Tensor) -> Tensor:
        return standardized(rewards)

    def weights(self, episodes: list[Episode]) -> list[float]:
        return [1 / (max(1, episode.num_tokens) * len(episodes)) for episode in episodes]
