"""The algorithms, as LightningModules."""

from rlvr_lightning.modules.cispo import CISPO
from rlvr_lightning.modules.grpo import GRPO
from rlvr_lightning.modules.policy_gradient import PolicyGradient
from rlvr_lightning.modules.sft import SFT
from rlvr_lightning.modules.strategy import FullySharded
from rlvr_lightning.modules.tokens import Tokens

__all__ = ["CISPO", "GRPO", "SFT", "FullySharded", "PolicyGradient", "Tokens"]
