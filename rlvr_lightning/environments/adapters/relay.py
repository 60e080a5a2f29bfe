"""A world for a program that has its own loop, and asks the model for each reply."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rlvr_lightning.environments.base import Episode, Feedback, Message, Score, World
from rlvr_lightning.environments.call_format import for_openai
from rlvr_lightning.environments.messages import is_prefilled, read_messages, read_tools, with_tools
from rlvr_lightning.errors import require

CLEAN_UP_SECONDS = 10


class NoMoreTurns(Exception):
    """The episode is out of turns or of tokens, or is over."""


class Question(NamedTuple):
    messages: list[Message]
    answer: asyncio.Future[Message]


class RelayWorld(World):
    """Write `program`, which calls `ask`. All of it runs on the shared event loop."""

    def __init__(self) -> None:
        self._questions: asyncio.Queue[Question | None] = asyncio.Queue()  # None once the program has ended
        self._open: Question | None = None
        self._task: asyncio.Task[Score] | None = None
        self._is_over = False

    async def program(self) -> Score:
        raise NotImplementedError

    async def ask(self, messages: Any, tools: Sequence[Mapping[str, Any]] = ()) -> Message:
        """The model's reply, in OpenAI's form. Requests that come at once are answered one after another."""
        if self._is_over:
            raise NoMoreTurns
        conversation = with_tools(_named(read_messages(messages, "messages")), read_tools(tools))
        question = Question(conversation, asyncio.get_running_loop().create_future())
        self._questions.put_nowait(question)
        return await question.answer

    async def start(self) -> list[Message]:  # type: ignore[override]
        self._task = asyncio.create_task(self._run())
        self._open = await self._questions.get()
        if self._open is None:
            await self._task  # for its error
        require(self._open, "it ended without asking the model anything.")
        assert self._open
        return self._open.messages

    async def _run(self) -> Score:
        try:
            return await self.program()
        except SystemExit as stop:  # in a task it would end the loop itself
            raise RuntimeError(f"sys.exit({stop.code!r}) was called") from stop
        finally:
            self._questions.put_nowait(None)

    async def act(self, reply: Message) -> Feedback:  # type: ignore[override]
        assert self._open and self._task
        asked = self._open.messages
        sent = for_openai([*asked, reply])[-1]
        if not self._open.answer.done():  # the program may have stopped waiting
            self._open.answer.set_result(sent)
        self._open = await self._questions.get()
        if self._open is None:
            score = await self._task
            return Feedback(reward=score.reward, done=True, metrics=score.metrics)
        now = self._open.messages
        added = now[len(asked) + 1 :]
        if added and now[: len(asked)] == asked and not is_prefilled(asked) and _is_echo(now[len(asked)], sent):
            return Feedback(added)  # so that the next turn goes on from the ids that were sampled
        return Feedback(conversation=now)

    async def score(self, episode: Episode) -> Score | None:  # type: ignore[override]
        """A program that is cut short is told so, and may still give a score. If it gives up, that earns 0."""
        if self._open is None or self._task is None:
            return None
        self._refuse_questions()
        try:
            return await self._task
        except Exception:
            return Score(0.0, {"accuracy": False})

    def _refuse_questions(self) -> None:
        self._is_over = True
        waiting = [self._questions.get_nowait() for _ in range(self._questions.qsize())]
        for question in filter(None, [self._open, *waiting]):
            if not question.answer.done():
                question.answer.set_exception(NoMoreTurns())
                question.answer.exception()  # or asyncio would complain that nobody has seen it

    async def close(self) -> None:  # type: ignore[override]
        if self._task:
            self._task.cancel()
            self._refuse_questions()
            await asyncio.wait([self._task], timeout=CLEAN_UP_SECONDS)


def _is_echo(message: Message, sent: Message) -> bool:
    [own] = read_messages(sent, "the reply")
    mine, theirs = ([call["function"] for call in each.get("tool_calls", ())] for each in (own, message))
    return message["role"] == "assistant" and message["content"].strip() == own["content"].strip() and mine == theirs


def _named(messages: list[Message]) -> list[Message]:
    """OpenAI's tool messages give a call's id, where templates want the tool's name."""
    names = {call.get("id"): call["function"]["name"] for each in messages for call in each.get("tool_calls", ())}
    return [
        {"name": names[each["tool_call_id"]], **each} if each.get("tool_call_id", "") in names else each
        for each in messages
    ]
