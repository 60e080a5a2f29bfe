"""Replies to given prompts, judged by reward functions."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from rlvr_lightning.environments.base import Environment, Episode, Message, Score, Task, Turn, World
from rlvr_lightning.environments.cells import AnyCase, find_column
from rlvr_lightning.environments.failures import EpisodeError, narrowed, tasks_of
from rlvr_lightning.environments.messages import EMPTY, holds_messages, is_prefilled, read_messages
from rlvr_lightning.environments.rewards.calling import Progress, Result, Sample
from rlvr_lightning.environments.rewards.loading import load_rewards
from rlvr_lightning.environments.tools import MAX_TURNS, Toolbox, ToolWorld
from rlvr_lightning.environments.user_code import UserCode
from rlvr_lightning.environments.worker import Failure, Overtime, Worker
from rlvr_lightning.errors import UserError, log, printable, require

PROMPT_COLUMNS = ("prompt", "question", "problem")
UNSHOWN_COLUMNS = ("system", "system_prompt", "tools")  # which a user may take for a part of the prompt
TIME_LIMIT = 120.0


class Prompts(Environment):
    """A task holds a `prompt` and the row's other `columns`. `PromptDataModule` describes the arguments."""

    also_given: Sequence[str] = ()  # further arguments that the rewards get

    def __init__(
        self,
        rewards: Sequence[Any],
        true_score: str | None = None,
        system_prompt: str | None = None,
        prompt_column: str | None = None,
        conversational: bool = False,
        time_limit: float | None = TIME_LIMIT,
        code: UserCode | None = None,
    ) -> None:
        require(time_limit is None or 0 < time_limit <= 86400, "--data.time_limit must be 0 to 86400 s, or null.")
        self.rewards = load_rewards(rewards, code or UserCode(), self.also_given)
        names = [reward.name for reward in self.rewards]
        self.true_score = names[0] if true_score is None and len(names) == 1 else true_score
        require(self.true_score in names, f"Set --data.true_score to the reward that picks best.ckpt: one of {names}.")
        self.objective = f"reward/{self.true_score}"
        self.system_prompt = system_prompt
        self.conversational = conversational
        self.prompt_columns = (prompt_column,) if prompt_column else PROMPT_COLUMNS
        self.progress: Callable[[], Progress] = Progress
        self.worker = Worker(_Caller(self.rewards), time_limit)
        self._told: set[str] = set()

    def parse_task(self, row: dict[str, Any]) -> Task:
        task = self.unscored_task(row)
        columns = task["columns"]
        for reward in self.rewards:
            reward.check(columns)
        for name in UNSHOWN_COLUMNS:
            if columns.get(name) not in EMPTY:
                fix = "Name the functions in --data.tools" if name == "tools" else "Put it in the prompt's messages"
                self._warn_once(name, f"The column {name!r} goes to the rewards, and not to the model. {fix}.")
        return task

    def unscored_task(self, row: dict[str, Any]) -> Task:
        """A row's task, even if it lacks what the rewards need."""
        prompt = self.prompt_of(row)
        columns = AnyCase({name: value for name, value in row.items() if name != "prompt"})
        return {"prompt": _messages(prompt) if self.conversational else prompt, "columns": columns}

    def prompt_of(self, row: dict[str, Any]) -> str | list[Message]:
        return read_prompt(row, self.prompt_columns)

    def identity(self, task: Task) -> Hashable:
        prompt = task["prompt"]
        return prompt.strip() if isinstance(prompt, str) else "\n".join(m["content"].strip() for m in prompt)

    def start(self, task: Task) -> list[Message]:
        return opening_messages(task["prompt"], self.system_prompt)

    def score(self, task: Task, replies: list[str]) -> Score:
        return self.score_all([Episode(task, turns=[Turn([], reply) for reply in replies])])[0]

    def score_all(self, episodes: Sequence[Episode]) -> list[Score]:
        try:
            return self.score_batch(episodes)
        except EpisodeError as error:  # a call covers many tasks, so find the one at fault
            raise narrowed(error, self.score_batch, episodes) from error

    def score_batch(self, episodes: Sequence[Episode]) -> list[Score]:
        return self.score_samples(episodes, [self.sample_of(episode) for episode in episodes], self.worker)

    def sample_of(self, episode: Episode) -> Sample:
        """What a reward function is told of an episode."""
        last = episode.turns[-1] if episode.turns else Turn([], "")
        reply = last.text if last.plain_text is None else last.plain_text
        opening = self.start(episode.task)
        earlier = episode.messages[len(opening) - is_prefilled(opening) :] if len(episode.turns) > 1 else []
        while earlier and earlier.pop()["role"] != "assistant":
            continue
        completion = [*earlier, last.message or {"role": "assistant", "content": reply}]
        ids = [token for turn in episode.turns for token in turn.ids]
        return Sample(episode.task["prompt"], reply, ids, episode.task["columns"], completion)

    def score_samples(self, episodes: Sequence[Episode], samples: list[Sample], worker: Worker) -> list[Score]:
        results = []
        for place, reward in enumerate(self.rewards if episodes else ()):
            try:
                results.append(worker(place, samples, self.progress()))
            except Failure as failure:
                message = f"The reward {reward.name} {failure} on {tasks_of(episodes)}. {self._advice(failure)}"
                raise EpisodeError(printable(message), failure.details) from failure
        return [self._combine(episode, parts) for episode, *parts in zip(episodes, *results, strict=True)]

    def _advice(self, failure: Failure) -> str:
        if isinstance(failure, Overtime):
            return "Make it faster, or raise --data.time_limit."
        if "string indices" in str(failure) and not self.conversational:
            return "If it expects lists of messages, set --data.conversational true."
        if "forked subprocess" in str(failure):
            return "To use a GPU in a reward, set --data.time_limit null."
        return "It must return a number, or None, for each completion."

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
        if all(result.value is None for result in results):
            self._warn_once(
                "none", f"Every reward returned None on task {episode.task.get('id')}. Such replies earn 0."
            )
        return Score(total, metrics)

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._told:
            self._told.add(topic)
            log.warning(printable(message))


class ToolPrompts(Prompts):
    """The model may call `tools` before it gives its last reply, which the rewards judge."""

    def __init__(self, tools: Sequence[Any], max_turns: int | None = None, **settings: Any) -> None:
        require(max_turns is None or max_turns >= 1, "--data.max_turns must be at least 1.")
        code = settings.setdefault("code", UserCode())
        super().__init__(**settings)
        self.toolbox = Toolbox(tools, code=code)
        self.max_turns = max_turns or MAX_TURNS
        self._told.add("tools")

    def open(self, task: Task) -> World:
        return ToolWorld(self, task, self.toolbox)


class _Caller:
    """Holds the rewards apart from the environment, so that dropping the environment ends its worker at once."""

    def __init__(self, rewards: Sequence[Callable[..., list[Result]]]) -> None:
        self.rewards = rewards

    def __call__(self, place: int, samples: list[Sample], progress: Progress) -> list[Result]:
        return self.rewards[place](samples, progress)


def read_prompt(row: dict[str, Any], columns: Sequence[str]) -> str | list[Message]:
    """The prompt in the first of `columns` that the row has."""
    if (column := find_column(row, *columns)) is None:
        raise UserError(f"the row has no {columns[0]!r}, only {list(row)}. Set --data.prompt_column.")
    prompt = row[column]
    if isinstance(prompt, str) and not holds_messages(prompt):
        require(prompt.strip(), "the prompt is empty. Fill it in, or remove the row.")
        return prompt
    require(isinstance(prompt, str | list | dict), "the prompt must be text, or a list of messages.")
    messages = read_messages(prompt, "the prompt")
    if is_prefilled(messages):
        require(len(messages) > 1, "the prompt is only an assistant message. Put a user message first.")
        require("tool_calls" not in messages[-1], "the prompt ends with a tool call. Add the tool's result.")
    return messages


def opening_messages(prompt: str | list[Message], system_prompt: str | None) -> list[Message]:
    messages = _messages(prompt)
    if system_prompt and messages[0]["role"] != "system":
        return [{"role": "system", "content": system_prompt}, *messages]
    return messages


def _messages(prompt: str | list[Message]) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
