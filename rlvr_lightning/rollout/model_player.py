"""The player that is a local model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rlvr_lightning.engine.samplers import Request, Sample, Sampler
from rlvr_lightning.environments import Environment, Episode, Message, Turn
from rlvr_lightning.rollout.chat import Chat
from rlvr_lightning.rollout.players import Player
from rlvr_lightning.seeds import derive


@dataclass
class ModelPlayer(Player):
    sampler: Sampler
    chat: Chat
    max_new_tokens: int
    max_episode_tokens: int
    temperature: float = 0.0

    def serve(self, environment: Environment, queue: list[Episode]) -> Iterator[tuple[Episode, Turn | None]]:
        asked: dict[int, tuple[Episode, list[Message], Request]] = {}  # by ticket
        while queue or asked:
            arrived = queue.copy()
            queue.clear()
            for episode in arrived:
                prompt = environment.view(episode.messages)
                if request := self._request(episode, prompt):
                    asked[self.sampler.submit(request)] = episode, prompt, request
                else:
                    yield episode, None
            for ticket, sample in sorted(self.sampler.advance().items()) if asked else ():
                episode, prompt, request = asked.pop(ticket)
                yield episode, self._turn(prompt, request, sample)

    def reply(self, environment: Environment, episodes: Sequence[Episode]) -> list[Turn | None]:
        turns = {id(episode): turn for episode, turn in self.serve(environment, list(episodes))}
        return [turns[id(episode)] for episode in episodes]

    def _request(self, episode: Episode, prompt: list[Message]) -> Request | None:
        """None if the prompt leaves no room for a reply."""
        context = self.chat.context(prompt, episode.turns[-1] if episode.turns else None)
        limit = min(self.max_new_tokens, self.max_episode_tokens - len(context))
        seed = derive(episode.seed, len(episode.turns))
        return Request(context, limit, seed, self.temperature, self.chat.stop_ids) if limit > 0 else None

    def _turn(self, prompt: list[Message], request: Request, sample: Sample) -> Turn:
        ids = tuple(sample.ids)
        return Turn(
            prompt=prompt,
            text=self.chat.text(ids),
            num_tokens=len(ids),
            cut_off=ids[-1] not in self.chat.stop_ids,
            context=request.context,
            ids=ids,
            logprobs=tuple(sample.logprobs),
            entropy=sample.entropy,
        )
