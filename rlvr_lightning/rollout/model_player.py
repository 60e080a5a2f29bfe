"""The player that is a local model."""

from collections.abc import Sequence
from dataclasses import dataclass

from rlvr_lightning.engine.samplers import Request, Sampler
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

    def reply(self, environment: Environment, episodes: Sequence[Episode]) -> list[Turn | None]:
        return self.desk(environment).turns_of(episodes)

    def desk(self, environment: Environment) -> Desk:
        return SamplerDesk(self, environment)

    def request(self, episode: Episode, prompt: list[Message]) -> Request | None:
        """None if the prompt leaves no room for a reply."""
        context = self.chat.context(prompt, episode.turns[-1] if episode.turns else None)
        limit = min(self.max_new_tokens, self.max_episode_tokens - len(context))
        seed = derive(episode.seed, len(episode.turns))
        return Request(context, limit, seed, self.temperature, self.chat.stop_ids) if limit > 0 else None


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
            measures = {"logprobs": tuple(sample.logprobs), "entropy": sample.entropy}
            answers.append((episode, self.player.chat.turn(prompt, request.context, tuple(sample.ids), **measures)))
        return answers
