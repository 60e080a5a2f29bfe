"""The player that is a local model."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from rlvr_lightning.engine.samplers import Request, Sample, Sampler
from rlvr_lightning.engine.samplers.base import WHOLE, Truncation
from rlvr_lightning.environments import Environment, Episode, Message, Turn
from rlvr_lightning.rollout.chat import Chat
from rlvr_lightning.rollout.players import Answer, Desk, Player, seen
from rlvr_lightning.seeds import derive


@dataclass
class ModelPlayer(Player):
    sampler: Sampler
    chat: Chat
    max_new_tokens: int
    max_episode_tokens: int
    temperature: float = 0.0
    truncation: Truncation = WHOLE
    groups: dict[str, int] = field(default_factory=dict)  # a number for each task

    def reply(self, environment: Environment, episodes: Sequence[Episode]) -> list[Turn | None]:
        return self.desk(environment).turns_of(episodes)

    def desk(self, environment: Environment) -> Desk:
        return SamplerDesk(self, environment)

    def group_of(self, episode: Episode) -> int:
        return self.groups.setdefault(str(episode.task.get("id")), len(self.groups))

    def request(self, episode: Episode, prompt: list[Message]) -> Request | None:
        """None if the prompt leaves no room for a reply."""
        context = self.chat.context(prompt, episode.turns[-1] if episode.turns else None)
        limit = min(self.max_new_tokens, self.max_episode_tokens - len(context))
        begun = episode.begun.ids if episode.begun else ()
        if limit <= len(begun):
            return None
        return Request(
            context=context + begun,
            limit=limit - len(begun),
            seed=derive(episode.seed, len(episode.turns)),
            temperature=self.temperature,
            stop_ids=self.chat.stop_ids,
            truncation=self.truncation,
            group=self.group_of(episode),
        )


class SamplerDesk(Desk):
    """Replies join and leave the sampler at any position."""

    player: ModelPlayer

    def __init__(self, player: ModelPlayer, environment: Environment) -> None:
        super().__init__(player, environment)
        self._asked: dict[int, tuple[Episode, list[Message], Request]] = {}  # by ticket
        self._out_of_room: list[Answer] = []

    def submit(self, episode: Episode) -> None:
        prompt = seen(self.environment, episode)
        if request := self.player.request(episode, prompt):
            self._asked[self.player.sampler.submit(request)] = episode, prompt, request
        else:
            self._out_of_room.append((episode, None))

    def advance(self) -> list[Answer]:
        answers = self._out_of_room
        self._out_of_room = []
        for ticket, sample in sorted(self.player.sampler.advance().items()) if self._asked else ():
            episode, prompt, request = self._asked.pop(ticket)
            answers.append((episode, self._turn(episode, prompt, request, sample)))
        return answers

    def _turn(self, episode: Episode, prompt: list[Message], request: Request, sample: Sample) -> Turn:
        begun = episode.begun or Turn(prompt, "")
        episode.begun = None
        return self.player.chat.turn(
            prompt,
            context=request.context[: len(request.context) - len(begun.ids)],
            ids=(*begun.ids, *sample.ids),
            logprobs=(*begun.logprobs, *sample.logprobs),
            entropy=begun.entropy + sample.entropy,
            version=self.player.sampler.version if sample.version is None else sample.version,
        )
