"""The player that is a local model."""

from collections.abc import Sequence
from dataclasses import dataclass

from rlvr_lightning.engine.sampling import Request, Sampler
from rlvr_lightning.environments import Environment, Episode, Turn
from rlvr_lightning.rollout.chat import Chat
from rlvr_lightning.rollout.players import Player
from rlvr_lightning.seeds import derive


@dataclass
class ModelPlayer(Player):
    sampler: Sampler
    chat: Chat
    max_new_tokens: int
    max_episode_tokens: int

    def reply(self, environment: Environment, episodes: Sequence[Episode]) -> list[Turn | None]:
        prompts = [environment.view(episode.messages) for episode in episodes]
        requests = {}
        for index, (episode, prompt) in enumerate(zip(episodes, prompts, strict=True)):
            context = self.chat.context(prompt, episode.turns[-1] if episode.turns else None)
            if (limit := min(self.max_new_tokens, self.max_episode_tokens - len(context))) > 0:
                requests[index] = Request(context, limit, derive(episode.seed, len(episode.turns)))

        turns: list[Turn | None] = [None] * len(episodes)
        for (index, request), sample in zip(requests.items(), self.sampler.sample([*requests.values()]), strict=True):
            ids = tuple(sample.ids)
            turns[index] = Turn(
                prompt=prompts[index],
                text=self.chat.text(ids),
                num_tokens=len(ids),
                cut_off=ids[-1] not in self.chat.stop_ids,
                context=request.context,
                ids=ids,
                logprobs=tuple(sample.logprobs),
                entropy=sample.entropy,
            )
        return turns

    def forget(self) -> None:
        self.sampler.forget()
