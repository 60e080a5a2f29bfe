"""Whatever writes replies."""

from collections.abc import Iterator, Sequence

from rlvr_lightning.environments import Environment, Episode, Turn
from rlvr_lightning.seeds import seeded


class Player:
    def reply(self, environment: Environment, episodes: Sequence[Episode]) -> Sequence[Turn | None]:
        """The next turn of each episode, in answer to `environment.view(episode.messages)`; None if out of room."""
        raise NotImplementedError

    def serve(self, environment: Environment, queue: list[Episode]) -> Iterator[tuple[Episode, Turn | None]]:
        """Take episodes from `queue` and yield each with its next turn, until none is left. The caller may add more.

        By default they go through `reply` in lock step.
        """
        while queue:
            episodes = queue.copy()
            queue.clear()
            yield from zip(episodes, self.reply(environment, episodes), strict=True)


class SolverPlayer(Player):
    """The environment's own teacher."""

    method = "solve"

    def reply(self, environment: Environment, episodes: Sequence[Episode]) -> list[Turn]:
        write = getattr(environment, self.method)
        return [
            Turn(environment.view(e.messages), write(e.task, e.replies, seeded(e.seed, len(e.turns)))) for e in episodes
        ]


class RandomPlayer(SolverPlayer):
    """Well-formed replies, chosen at random."""

    method = "guess"
