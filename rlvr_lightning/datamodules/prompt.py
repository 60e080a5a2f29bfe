"""Your own prompts and reward functions."""

import json
import os
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlvr_lightning.arguments import inherited
from rlvr_lightning.datamodules.base import EnvironmentDataModule
from rlvr_lightning.datamodules.reading import read_rows
from rlvr_lightning.environments import Task
from rlvr_lightning.environments.cells import free_id
from rlvr_lightning.environments.prompt import TIME_LIMIT, Prompts
from rlvr_lightning.errors import UserError, brief, import_extra, require

if TYPE_CHECKING:
    RewardEntry = Any
    Dataset = Any
else:  # what the command line's parser sees: under Callable or Any it would import what a config names
    RewardEntry = str | dict
    Dataset = str


class PromptDataModule(EnvironmentDataModule):
    """Prompts from files or a Hugging Face dataset, judged by reward functions written for TRL or verl.

    Args:
        rewards: Each is `exact_match`, `number`, `tag_format`, `math_verify`, `file.py:function`, an import path or,
            in Python, a callable; or a mapping with one of these as `function`, and any of `weight`, `args`, `name`.
        true_score: The name of the reward that gives `accuracy` and picks `best.ckpt`. Needed if there are several.
        system_prompt: Put before every prompt that has no system message of its own.
        prompt_column: Where the prompts are. By default `prompt`, `question` or `problem`.
        conversational: Give the rewards lists of messages even where the prompts are plain text.
        time_limit: Seconds for one reward function on one batch, which runs in a child process. With null there is
            no limit and no child.
        dataset: Instead of `train_file`, a Hugging Face dataset's id or folder or, in Python, the object.
        dataset_config: The dataset's configuration, where it has several.
        train_split: The dataset's split to train on.
        dev_split: The dataset's split that picks `best.ckpt`. Without it or `dev_file`, one is split off.
    """

    def __init__(
        self,
        rewards: list[RewardEntry],
        true_score: str | None = None,
        system_prompt: str | None = None,
        prompt_column: str | None = None,
        conversational: bool = False,
        time_limit: float | None = TIME_LIMIT,
        dataset: Dataset | None = None,
        dataset_config: str | None = None,
        train_split: str = "train",
        dev_split: str | None = None,
        *,  # those of EnvironmentDataModule
        tasks_per_step: int = 8,
        train_file: str | None = None,
        dev_file: str | None = None,
        test_file: str | None = None,
        dev_size: int | None = None,
        seed: int | None = None,
        dev_seed: int = 0,
    ) -> None:
        require(dataset is None or not train_file, "Set --data.dataset or --data.train_file, not both.")
        require(not dev_split or dataset is not None, "--data.dev_split needs --data.dataset.")
        require(not (dev_split and dev_file), "Set --data.dev_split or --data.dev_file, not both.")
        prompts = Prompts(rewards, true_score, system_prompt, prompt_column, conversational, time_limit)
        source = dataset
        # Lightning takes the hyper-parameters from these variables, and a checkpoint may hold only plain data.
        rewards = _plain(rewards)
        train_file = _plain(train_file)
        dev_file = _plain(dev_file)
        test_file = _plain(test_file)
        dataset = os.fspath(dataset) if isinstance(dataset, str | os.PathLike) else None
        super().__init__(prompts, **inherited(EnvironmentDataModule, locals()))
        self.save_hyperparameters(logger=False)
        self.dataset = dataset or source
        self.dataset_config = dataset_config
        self.train_split = train_split
        self.dev_split = dev_split
        self._prompts = prompts
        prompts.progress = self._progress

    def setup(self, stage: str) -> None:
        self._prompts.worker.start()
        super().setup(stage)

    def read_tasks(self, path: str) -> list[Task]:
        return self._tasks(read_rows(path), Path(path).stem)

    def load_train(self) -> list[Task] | None:
        return super().load_train() if self.dataset is None else self._split(self.train_split)

    def load_dev(self) -> list[Task]:
        if self.dev_file:
            return self.read_tasks(self.dev_file)
        if self.dev_split:
            return self._split(self.dev_split)
        require(self._given_train, "There are no prompts. Set --data.train_file or --data.dataset.")
        return self.split_off(self._given_train or [])

    def train_tasks(self, step: int, draw: int = 0) -> list[Task]:
        require(self.train_pool, "There are no prompts to train on. Set --data.train_file or --data.dataset.")
        return super().train_tasks(step, draw)

    def _progress(self) -> tuple[int, int]:
        return (self.trainer.global_step, self.trainer.max_steps) if self.trainer else (0, 0)

    def _tasks(self, rows: Iterable[tuple[str, dict[str, Any]]], stem: str) -> list[Task]:
        tasks: dict[str, Task] = {}
        for where, row in rows:
            try:
                task = self.environment.parse_task(row)
            except ValueError as error:
                raise UserError(f"{where}: {error}") from error
            name = free_id(row, stem, tasks)
            tasks[name] = {**task, "id": name}
        return list(tasks.values())

    @cached_property
    def _loaded(self) -> Any:
        if not isinstance(self.dataset, str):
            return self.dataset
        library = import_extra("datasets", "data")
        folder = Path(self.dataset)
        require(not folder.is_file(), f"{folder} is a file. Give it as --data.train_file.")
        try:
            if (folder / "state.json").exists() or (folder / "dataset_dict.json").exists():
                return library.load_from_disk(self.dataset)
            return library.load_dataset(self.dataset, self.dataset_config)
        except Exception as error:
            raise UserError(f"Cannot load the dataset {self.dataset}: {brief(error)}. Check --data.dataset.") from error

    def _split(self, name: str) -> list[Task]:
        splits = self._loaded if isinstance(self._loaded, dict) else {self.train_split: self._loaded}
        require(name in splits, f"The dataset has no split {name!r}, only {list(splits)}. Choose one of those.")
        return self._tasks(_dataset_rows(splits[name], name), name)


def _dataset_rows(split: Any, name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    require(hasattr(split, "__len__"), "A streamed dataset cannot be shuffled or split. Load it with streaming=False.")
    for number, row in enumerate(split.with_format(None) if hasattr(split, "with_format") else split, 1):
        where = f"The dataset's {name} split, row {number}"
        require(isinstance(row, dict), f"{where}: a row must be a dict of columns.")
        yield where, row


def _plain(value: Any) -> Any:
    def describe(item: Any) -> str:
        if isinstance(item, os.PathLike):
            return os.fspath(item)
        named = item if hasattr(item, "__qualname__") else type(item)
        return f"{named.__module__}:{named.__qualname__}"

    return json.loads(json.dumps(value, default=describe))
