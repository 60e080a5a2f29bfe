"""One reply to a given prompt, judged by reward functions."""

import re
import time
from collections.abc import Callable, Hashable, Sequence
from types import SimpleNamespace
from typing import Any

from rlvr_lightning.environments.base import Environment, Episode, Message, Score, Task, Turn
from rlvr_lightning.environments.cells import find_column
from rlvr_lightning.environments.rewards.calling import Result, Sample
from rlvr_lightning.environments.rewards.loading import load_rewards
from rlvr_lightning.environments.worker import Failure, Overtime, Worker
from rlvr_lightning.errors import UserError, log, printable, require

PROMPT_COLUMNS = ("prompt", "question", "problem")
TIME_LIMIT = 120.0


class Prompts(Environment):
    """A task holds a `prompt` and the row's other `columns`. `PromptDataModule` describes the arguments."""

    def __init__(
        self,
        rewards: Sequence[Any],
        true_score: str | None = None,
        system_prompt: str | None = None,
        prompt_column: str | None = None,
        conversational: bool = False,
        time_limit: float | None = TIME_LIMIT,
    ) -> None:
        require(time_limit is None or 0 < time_limit <= 86400, "--data.time_limit must be 0 to 86400 s, or null.")
        self.rewards = load_rewards(rewards)
        names = [reward.name for reward in self.rewards]
        self.true_score = names[0] if true_score is None and len(names) == 1 else true_score
        require(self.true_score in names, f"Set --data.true_score to the reward that picks best.ckpt: one of {names}.")
        self.objective = f"reward/{self.true_score}"
        self.system_prompt = system_prompt
        self.conversational = conversational
        self.prompt_columns = (prompt_column,) if prompt_column else PROMPT_COLUMNS
        self.progress: Callable[[], tuple[int, int]] | None = None  # the trainer's step and its max_steps
        self.worker = Worker(_Caller(self.rewards), time_limit)
        self._warned = False

    def parse_task(self, row: dict[str, Any]) -> Task:
        prompt = read_prompt(row, self.prompt_columns)
        columns = {name: value for name, value in row.items() if name != "prompt"}
        for reward in self.rewards:
            reward.check(columns)
        return {"prompt": _messages(prompt) if self.conversational else prompt, "columns": columns}

    def identity(self, task: Task) -> Hashable:
        prompt = task["prompt"]
        return prompt.strip() if isinstance(prompt, str) else "\n".join(m["content"].strip() for m in prompt)

    def start(self, task: Task) -> list[Message]:
        return opening_messages(task["prompt"], self.system_prompt)

    def score(self, task: Task, replies: list[str]) -> Score:
        return self.score_all([Episode(task, turns=[Turn([], reply) for reply in replies])])[0]

    def score_all(self, episodes: Sequence[Episode]) -> list[Score]:
        results = [self._results(place, episodes) for place in range(len(self.rewards))] if episodes else []
        return [self._combine(episode, parts) for episode, *parts in zip(episodes, *results, strict=True)]

    def _combine(self, episode: Episode, results: list[Result]) -> Score:
        total = 0.0
        metrics = {}
        for reward, (value, extras) in zip(self.rewards, results, strict=True):
            metrics.update({f"extra/{name}": extra for name, extra in extras.items()})
            if value is not None:
                total += reward.weight * value
                metrics[f"reward/{reward.name}"] = value
                if reward.name == self.true_score:
                    metrics["accuracy"] = value >= 1
        if not self._warned and all(result.value is None for result in results):
            self._warned = True
            log.warning(printable(f"Every reward returned None on task {episode.task.get('id')}. Such replies earn 0."))
        return Score(total, metrics)

    def _call(self, place: int, episodes: Sequence[Episode]) -> list[Result]:
        step, max_steps = self.progress() if self.progress else (0, 0)
        samples = []
        for episode in episodes:
            turn = episode.turns[-1] if episode.turns else Turn([], "")
            samples.append(Sample(episode.task["prompt"], turn.text, list(turn.ids), episode.task["columns"]))
        return self.worker(place, samples, SimpleNamespace(global_step=step, max_steps=max_steps))

    def _results(self, place: int, episodes: Sequence[Episode]) -> list[Result]:
        try:
            return self._call(place, episodes)
        except Failure as failure:
            fix = "It must return a number, or None, for each completion."
            if isinstance(failure, Overtime):
                fix = "Make it faster, or raise --data.time_limit."
            elif "string indices" in str(failure) and not self.conversational:
                fix = "If it expects lists of messages, set --data.conversational true."
            elif "forked subprocess" in str(failure):
                fix = "To use a GPU in a reward, set --data.time_limit null."
            where = self._culprit(place, episodes, failure)
            raise UserError(
                printable(f"The reward {self.rewards[place].name} {failure} on {where}. {fix}")
            ) from failure

    def _culprit(self, place: int, episodes: Sequence[Episode], failure: Failure) -> str:
        """A call covers many tasks, so find the one at fault by calling again for each group."""
        groups: dict[str, list[Episode]] = {}
        for episode in episodes:
            groups.setdefault(str(episode.task.get("id")), []).append(episode)
        if len(groups) == 1:
            return f"task {next(iter(groups))}"
        deadline = time.monotonic() + (self.worker.seconds or TIME_LIMIT)
        for name, group in groups.items():
            try:
                self._call(place, group)
            except Failure as again:
                if re.sub(r"\d+", "", str(again)) == re.sub(r"\d+", "", str(failure)):  # counts differ
                    return f"task {name}"
            if time.monotonic() > deadline:
                break
        return f"the batch of {len(groups)} tasks that starts with {next(iter(groups))}"


class _Caller:
    """Holds the rewards apart from the environment, so that dropping the environment ends its worker at once."""

    def __init__(self, rewards: Sequence[Callable[..., list[Result]]]) -> None:
        self.rewards = rewards

    def __call__(self, place: int, samples: list[Sample], trainer_state: Any) -> list[Result]:
        return self.rewards[place](samples, trainer_state)


def read_prompt(row: dict[str, Any], columns: Sequence[str]) -> str | list[Message]:
    """The prompt in the first of `columns` that the row has."""
    if (column := find_column(row, *columns)) is None:
        raise UserError(f"the row has no {columns[0]!r}, only {list(row)}. Set --data.prompt_column.")
    return _checked(row[column])


def opening_messages(prompt: str | list[Message], system_prompt: str | None) -> list[Message]:
    messages = _messages(prompt)
    if system_prompt and messages[0]["role"] != "system":
        return [{"role": "system", "content": system_prompt}, *messages]
    return messages


def _messages(prompt: str | list[Message]) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def _checked(prompt: Any) -> str | list[Message]:
    if isinstance(prompt, str):
        require(prompt.strip(), "the prompt is empty. Fill it in, or remove the row.")
        return prompt
    require(
        isinstance(prompt, list)
        and prompt
        and all(
            isinstance(m, dict) and all(isinstance(m.get(key), str) for key in ("role", "content")) for m in prompt
        ),
        "the prompt must be text, or a list of messages whose role and content are text.",
    )
    require(prompt[-1]["role"] != "assistant", "the prompt ends with an assistant message. Remove that message.")
    return [{"role": message["role"], "content": message["content"]} for message in prompt]
