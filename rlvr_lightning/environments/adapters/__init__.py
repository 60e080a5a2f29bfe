"""Other people's environments and agents, unchanged. TRL's is `PromptDataModule`'s `environment_factory`."""

from rlvr_lightning.environments.adapters.agent import Agent
from rlvr_lightning.environments.adapters.open_env import OpenEnv
from rlvr_lightning.environments.adapters.text_arena import TextArena
from rlvr_lightning.environments.adapters.verifiers import Verifiers

__all__ = ["Agent", "OpenEnv", "TextArena", "Verifiers"]
