"""Calling a reward function in TRL's way or in verl's, and checking what it returns."""

import asyncio
import inspect
import math
import os
import reprlib
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from statistics import fmean
from typing import Any, NamedTuple

from rlvr_lightning.environments.base import Message
from rlvr_lightning.environments.cells import find_column
from rlvr_lightning.environments.rewards.ready import ReadyMade, ground_truth
from rlvr_lightning.environments.worker import Failure
from rlvr_lightning.errors import UserError

TRL_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")


class Sample(NamedTuple):
    prompt: str | list[Message]
    reply: str
    ids: list[int]
    row: dict[str, Any]  # the other columns


class Result(NamedTuple):
    value: float | None
    extras: dict[str, float]


def takes_replies(function: Callable[..., Any]) -> bool:
    """Tell a reward function from a factory of them."""
    return not inspect.signature(function).parameters.keys().isdisjoint([*TRL_ARGUMENTS, "solution_str"])


class Reward:
    """A reward function with its name, its weight and any fixed arguments."""

    def __init__(self, name: str, function: Callable[..., Any], weight: float, args: dict[str, Any]) -> None:
        self.name = name
        self.function = function
        self.weight = weight
        self.args = args
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self._named = [p.name for p in named]
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._is_verl = "solution_str" in self._named
        given = {*args, *(VERL_ARGUMENTS if self._is_verl else TRL_ARGUMENTS)}
        required = [p.name for p in named if p.default is p.empty and p.name not in given]
        self._needs = [] if isinstance(function, ReadyMade) else required
        if not (isinstance(function, ReadyMade) or self._takes_all or takes_replies(function)):
            raise UserError("it takes no `completions`, `solution_str` or **kwargs. A factory needs `args`, even {}")

    def check(self, row: dict[str, Any]) -> None:
        """Refuse a row that lacks what the function needs."""
        if isinstance(self.function, ReadyMade):
            self.function.check(row)
        elif self._is_verl and "ground_truth" in self._named:
            ground_truth(row)
        for name in self._needs:
            if find_column(row, name) is None:
                raise UserError(f"the reward {self.name} needs a column {name!r}, but the row has only {list(row)}.")

    def __call__(self, samples: list[Sample], trainer_state: Any) -> list[Result]:
        if isinstance(self.function, ReadyMade):
            return [_result(self.function(sample.reply, sample.row)) for sample in samples]
        if self._is_verl:
            return [_result(output) for output in _awaited([self._call_verl(sample) for sample in samples])]
        return self._call_trl(samples, trainer_state)

    def _call(self, arguments: dict[str, Any]) -> Any:
        found = {name: arguments[key] for name in self._named if (key := find_column(arguments, name))}
        return self.function(**{**(arguments if self._takes_all else {}), **found, **self.args})

    def _call_verl(self, sample: Sample) -> Any:
        row = sample.row
        arguments = {
            "data_source": None,
            **row,
            "solution_str": sample.reply,
            "extra_info": row.get("extra_info") or {},
        }
        with suppress(UserError):  # `check` has refused the row if the function needs it
            arguments["ground_truth"] = ground_truth(row)
        return self._call(arguments)

    def _call_trl(self, samples: list[Sample], trainer_state: Any) -> list[Result]:
        metrics: dict[str, list[float]] = defaultdict(list)
        extras: dict[str, list[Any]] = defaultdict(list)
        columns = dict.fromkeys(column for sample in samples for column in sample.row)
        arguments = {
            **{column: [sample.row.get(column) for sample in samples] for column in columns},
            "prompts": [sample.prompt for sample in samples],
            "completions": [
                s.reply if isinstance(s.prompt, str) else [{"role": "assistant", "content": s.reply}] for s in samples
            ],
            "completion_ids": [sample.ids for sample in samples],
            "trainer_state": trainer_state,
            "log_extra": lambda column, values: extras[column].extend(values),
            "log_metric": lambda name, value: metrics[name].append(float(value)),
        }
        [output] = _awaited([self._call(arguments)])
        if not isinstance(output, Iterable) or isinstance(output, str | dict):
            raise Failure(f"returned {reprlib.repr(output)} instead of a list")
        values = list(output)
        if len(values) != len(samples):
            raise Failure(f"returned {len(values)} rewards for {len(samples)} completions")
        means = {name: fmean(logged) for name, logged in metrics.items()}
        whole = {name: logged for name, logged in extras.items() if len(logged) == len(samples)}
        return [
            _result(value, means | {name: logged[place] for name, logged in whole.items()})
            for place, value in enumerate(values)
        ]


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

    return asyncio.run_coroutine_threadsafe(gather(), _event_loop(os.getpid())).result()


@cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """One lasting loop, since async clients bind to the first. Its own thread spares a notebook's running loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
