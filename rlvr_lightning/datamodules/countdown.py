"""Countdown puzzles, generated or from files."""

from collections.abc import Sequence
from typing import Literal

from rlvr_lightning.arguments import inherited
from rlvr_lightning.datamodules.base import EnvironmentDataModule
from rlvr_lightning.environments.countdown.environment import SYSTEM_PROMPT, TIER_SHARES, Countdown


class CountdownDataModule(EnvironmentDataModule):
    """Countdown puzzles. A file's rows hold `numbers` and `target`, and may hold `id` and `difficulty`.

    Args:
        reward: With the right numbers and a wrong value, `step` gives 0.1 and `dense` more the closer it is.
        system_prompt: The instructions. An empty one sends no system message.
        tier_shares: The weights of easy, medium and hard puzzles among generated ones.
        teacher_thinks: The solver writes out its steps. If false, it and the random player give the answer alone.
        examples: Expressions such as `14+6-3`. The prompt shows each as an earlier puzzle of the chat, with its answer.
        largest_first: Show a puzzle's numbers in falling order, so that a small model has fewer patterns to learn.
    """

    def __init__(
        self,
        reward: Literal["step", "dense"] = "dense",
        system_prompt: str = SYSTEM_PROMPT,
        tier_shares: Sequence[float] = TIER_SHARES,
        teacher_thinks: bool = True,
        examples: Sequence[str] = (),
        largest_first: bool = False,
        *,  # those of EnvironmentDataModule
        tasks_per_step: int = 8,
        train_file: str | None = None,
        dev_file: str | None = None,
        test_file: str | None = None,
        dev_size: int | None = None,
        seed: int | None = None,
        dev_seed: int = 0,
        concurrency: int | None = None,
        time_limit: float | None = 600.0,
        max_failed_share: float = 0.2,
        error_reward: float | None = None,
        workers: int = 1,
    ) -> None:
        rules = Countdown(reward, system_prompt, tier_shares, teacher_thinks, examples, largest_first)
        super().__init__(rules, **inherited(EnvironmentDataModule, locals()))
        self.save_hyperparameters(logger=False)
