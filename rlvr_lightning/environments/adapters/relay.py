"""A world for a program that has its own loop, and asks the model for each reply."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rlvr_lightning.environments.base import Episode, Feedback, Message, Outcome, Score, World
from rlvr_lightning.environments.call_format import for_openai
from rlvr_lightning.environments.messages import is_prefilled, read_messages, read_tools, with_tools
from rlvr_lightning.errors import Unsupported, require
from rlvr_lightning.execution.failures import is_outage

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
        self._task: asyncio.Task[Score | None] | None = None
        self._refusal: Unsupported | None = None
        self._is_over = False

    async def program(self) -> Score | None:
        """Returns the episode's score, or None to leave it unjudged."""
        raise NotImplementedError

    async def ask(self, messages: Any, tools: Sequence[Mapping[str, Any]] = ()) -> Message:
        """The model's reply, in OpenAI's form. Requests that come at once are answered one after another."""
        if self._is_over:
            raise NoMoreTurns
        try:
            conversation = with_tools(_named(read_messages(messages, "messages")), read_tools(tools))
        except Unsupported as refusal:  # it must end the run, whatever the program makes of it
            self._refusal = refusal
            self._questions.put_nowait(None)
            raise
        question = Question(conversation, asyncio.get_running_loop().create_future())
        self._questions.put_nowait(question)
        return await question.answer

    async def start(self) -> list[Message]:  # type: ignore[override]
        self._task = asyncio.create_task(self._run())
        if await self._next_question() is None:
            await self._task  # for its error
        require(self._open, "it ended without asking the model anything.")
        assert self._open
        return self._open.messages

    async def _next_question(self) -> Question | None:
        self._open = await self._questions.get()
        if self._refusal:
            raise self._refusal
        return self._open

    async def _run(self) -> Score | None:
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
        if await self._next_question() is None:
            score = await self._task or Score(0.0)
            return Feedback(reward=score.reward, done=True, metrics=score.metrics)
        now = self._open.messages
        added = now[len(asked) + 1 :]
        if added and now[: len(asked)] == asked and not is_prefilled(asked) and _is_echo(now[len(asked)], sent):
            return Feedback(added)  # so that the next turn goes on from the ids that were sampled
        return Feedback(conversation=now)

    async def score(self, episode: Episode) -> Score | None:  # type: ignore[override]
        """A program that is cut short is told so, and may still give a score. If it gives up, the replies broke it."""
        assert self._task
        self._refuse_questions()
        try:
            score = await self._task
        except Exception as error:
            if is_outage(error):
                raise
            episode.outcome = Outcome.BROKE_CHECKER
            return Score(0.0, {"accuracy": False})
        episode.outcome = Outcome.SCORED if score else Outcome.NOT_JUDGED
        return score if self._open else None  # or else its last turn has had it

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
