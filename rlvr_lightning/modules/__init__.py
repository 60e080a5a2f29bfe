"""The algorithms, as LightningModules."""

from rlvr_lightning.modules.cispo import CISPO
from rlvr_lightning.modules.credit import by_token, discounted, rewards_by_turn
from rlvr_lightning.modules.dapo import DAPO
from rlvr_lightning.modules.distill import Distill
from rlvr_lightning.modules.dr_grpo import DrGRPO
from rlvr_lightning.modules.gigpo import GiGPO
from rlvr_lightning.modules.grpo import GRPO
from rlvr_lightning.modules.gspo import GSPO
from rlvr_lightning.modules.maxrl import MaxRL
from rlvr_lightning.modules.policy_gradient import PolicyGradient
from rlvr_lightning.modules.ppo import PPO
from rlvr_lightning.modules.raft import RAFT
from rlvr_lightning.modules.rloo import RLOO
from rlvr_lightning.modules.sft import SFT
from rlvr_lightning.modules.strategy import FullySharded
from rlvr_lightning.modules.tokens import Tokens
from rlvr_lightning.modules.tree_credit import TreeCredit

__all__ = [
    "CISPO",
    "DAPO",
    "GRPO",
    "GSPO",
    "PPO",
    "RAFT",
    "RLOO",
    "SFT",
    "Distill",
    "DrGRPO",
    "FullySharded",
    "GiGPO",
    "MaxRL",
    "PolicyGradient",
    "Tokens",
    "TreeCredit",
    "by_token",
    "discounted",
    "rewards_by_turn",
]
