"""Calling a reward function in TRL's way or in verl's, and checking what it returns."""

import asyncio
import inspect
import math
import re
import reprlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from statistics import fmean
from typing import Any, NamedTuple

from rlvr_lightning.environments.background import resolved
from rlvr_lightning.environments.base import Message
from rlvr_lightning.environments.cells import AnyCase, column_name, find_column
from rlvr_lightning.environments.messages import is_prefilled
from rlvr_lightning.environments.rewards.ready import ReadyMade, ground_truth
from rlvr_lightning.environments.worker import Failure
from rlvr_lightning.errors import UserError

TRL_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
VERL_BATCH_ARGUMENTS = tuple(f"{name}s" for name in VERL_ARGUMENTS)


class Progress(NamedTuple):
    """The fields of transformers' `TrainerState` that have a meaning here."""

    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0.0  # passes over the training tasks
    num_train_epochs: int = 0


class Sample(NamedTuple):
    prompt: str | list[Message]
    reply: str  # the last one, as the model wrote it, less special tokens
    ids: list[int]  # of all replies
    row: dict[str, Any]  # the other columns
    completion: list[Message]  # all that follows the prompt, tool calls and their results included

    @property
    def whole_reply(self) -> str:
        """With its prefill, if that opens a tag or a box. Other prefills are left out, as they may hold numbers."""
        if isinstance(self.prompt, str) or not is_prefilled(self.prompt):
            return self.reply
        prefill = self.prompt[-1]["content"]
        return prefill + self.reply if re.search(r"<\w+>|\\boxed\{|####", prefill) else self.reply


class Result(NamedTuple):
    value: float | None
    extras: dict[str, float]


def takes_replies(function: Callable[..., Any]) -> bool:
    """Tell a reward function from a factory of them."""
    names = inspect.signature(function).parameters.keys()
    return not names.isdisjoint([*TRL_ARGUMENTS, "solution_str", "solution_strs"])


class Reward:
    """A reward function with its name, its weight and any fixed arguments."""

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        weight: float,
        args: dict[str, Any],
        also_given: Iterable[str] = (),
    ) -> None:
        self.name = name
        self.function = function
        self.weight = weight
        self.args = args
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self._named = [p.name for p in named]
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._is_verl = "solution_str" in self._named
        self._is_verl_batch = "solution_strs" in self._named
        verl = VERL_BATCH_ARGUMENTS if self._is_verl_batch else VERL_ARGUMENTS
        given = {*args, *(verl if self._is_verl or self._is_verl_batch else TRL_ARGUMENTS), *also_given}
        required = [p.name for p in named if p.default is p.empty and p.name not in given]
        self._needs = [] if isinstance(function, ReadyMade) else required
        if not (isinstance(function, ReadyMade) or self._takes_all or takes_replies(function)):
            raise UserError("it takes no `completions`, `solution_str` or **kwargs. A factory needs `args`, even {}")

    def check(self, row: dict[str, Any]) -> None:
        """Refuse a row that lacks what the function needs."""
        if isinstance(self.function, ReadyMade):
            self.function.check(row)
        elif (
            (self._is_verl and "ground_truth" in self._named) or self._is_verl_batch and "ground_truths" in self._named
        ):
            ground_truth(row)
        for name in self._needs:
            if find_column(row, name) is None:
                raise UserError(f"the reward {self.name} needs a column {name!r}, but the row has only {list(row)}.")

    def __call__(self, samples: list[Sample], progress: Progress) -> list[Result]:
        if isinstance(self.function, ReadyMade):
            return list(map(_result, self.function.judge_all([(each.whole_reply, each.row) for each in samples])))
        if self._is_verl:
            return [_result(output) for output in _awaited([self._call(_verl_arguments(each)) for each in samples])]
        if self._is_verl_batch:
            rows = [_verl_arguments(sample) for sample in samples]
            arguments = {f"{name}s": [row.get(name) for row in rows] for name in VERL_ARGUMENTS}
            return [_result(value) for value in self._call_for_list(arguments, len(samples))]
        return self._call_trl(samples, progress)

    def _call(self, arguments: dict[str, Any]) -> Any:
        found = {name: arguments[key] for name in self._named if (key := find_column(arguments, name))}
        return self.function(**{**(arguments if self._takes_all else {}), **found, **self.args})

    def _call_for_list(self, arguments: dict[str, Any], count: int) -> list[Any]:
        [output] = _awaited([self._call(arguments)])
        if not isinstance(output, Iterable) or isinstance(output, str | dict):
            raise Failure(f"returned {reprlib.repr(output)} instead of a list")
        values = list(output)
        if len(values) != count:
            raise Failure(f"returned {len(values)} rewards for {count} completions")
        return values

    def _call_trl(self, samples: list[Sample], progress: Progress) -> list[Result]:
        from transformers.trainer_callback import TrainerState

        metrics: dict[str, list[float]] = defaultdict(list)
        extras: dict[str, list[Any]] = defaultdict(list)
        rows = [AnyCase(sample.row) for sample in samples]
        columns = dict.fromkeys(column for row in rows for column in row)
        arguments: dict[str, Any] = {column: [row.get(column) for row in rows] for column in columns}
        # A function may look in its **kwargs for `answer`, where the file has `Answer`.
        arguments |= {
            column_name(name): values for name, values in arguments.items() if column_name(name) not in columns
        }
        arguments |= {
            "prompts": [sample.prompt for sample in samples],
            "completions": [
                sample.reply if isinstance(sample.prompt, str) else sample.completion for sample in samples
            ],
            "completion_ids": [sample.ids for sample in samples],
            "trainer_state": TrainerState(**progress._asdict()),
            "log_extra": lambda column, values: extras[column].extend(values),
            "log_metric": lambda name, value: metrics[name].append(float(value)),
        }
        values = self._call_for_list(arguments, len(samples))
        means = {name: fmean(logged) for name, logged in metrics.items()}
        whole = {name: logged for name, logged in extras.items() if len(logged) == len(samples)}
        return [
            _result(value, means | {name: logged[place] for name, logged in whole.items()})
            for place, value in enumerate(values)
        ]


def _verl_arguments(sample: Sample) -> dict[str, Any]:
    row = AnyCase(sample.row)
    arguments = {**row, "data_source": row.get("data_source"), "extra_info": row.get("extra_info") or {}}
    with suppress(UserError):  # `check` has refused the row if the function needs it
        arguments["ground_truth"] = ground_truth(row)
    return arguments | {"solution_str": sample.reply}


def _result(value: Any, extras: dict[str, Any] | None = None) -> Result:
    if isinstance(value, dict) and "score" in value:
        value, extras = value["score"], {name: extra for name, extra in value.items() if name != "score"}
    if value is not None and _finite(value) is None:
        raise Failure(f"returned {reprlib.repr(value)} instead of a finite number or None")
    numbers = {str(name): number for name, extra in (extras or {}).items() if (number := _finite(extra)) is not None}
    return Result(_finite(value), numbers)


def _finite(value: Any) -> float | None:
    try:
        return float(value) if math.isfinite(value) else None
    except (TypeError, ValueError, OverflowError):
        return None


def _awaited(outputs: list[Any]) -> list[Any]:
    if not any(map(inspect.isawaitable, outputs)):
        return outputs

    async def gather() -> list[Any]:
        return await asyncio.gather(*outputs)

    return resolved(gather())
