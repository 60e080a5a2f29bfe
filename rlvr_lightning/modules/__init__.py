"""The algorithms, as LightningModules."""

from rlvr_lightning.modules.cispo import CISPO
from rlvr_lightning.modules.dapo import DAPO
from rlvr_lightning.modules.dr_grpo import DrGRPO
from rlvr_lightning.modules.grpo import GRPO
from rlvr_lightning.modules.gspo import GSPO
from rlvr_lightning.modules.maxrl import MaxRL
from rlvr_lightning.modules.policy_gradient import PolicyGradient
from rlvr_lightning.modules.raft import RAFT
from rlvr_lightning.modules.rloo import RLOO
from rlvr_lightning.modules.sft import SFT
from rlvr_lightning.modules.strategy import FullySharded
from rlvr_lightning.modules.tokens import Tokens

__all__ = [
    "CISPO",
    "DAPO",
    "GRPO",
    "GSPO",
    "RAFT",
    "RLOO",
    "SFT",
    "DrGRPO",
    "FullySharded",
    "MaxRL",
    "PolicyGradient",
    "Tokens",
]
