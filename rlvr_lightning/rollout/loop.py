"""The one loop that plays episodes, for training, evaluation, collection and play."""

import math
from collections.abc import Sequence

from rlvr_lightning.environments import Environment, Episode, Turn
from rlvr_lightning.errors import UserError, require
from rlvr_lightning.rollout.players import Player


def play(environment: Environment, player: Player, episodes: list[Episode]) -> list[Episode]:
    """Play episodes to their end and score them, in place."""
    unroll(environment, player, episodes)
    score(environment, episodes)
    return episodes


def unroll(environment: Environment, player: Player, episodes: Sequence[Episode]) -> None:
    """Play all episodes at once, so that the player can batch its work. Each goes on as soon as it has a reply."""
    queue = [episode for episode in episodes if begin(environment, episode)]
    for episode, turn in player.serve(environment, queue):
        if turn is None:
            episode.out_of_room = True
            if not episode.turns:  # scoring can then count on a reply
                episode.turns.append(Turn(episode.messages, ""))
            continue
        episode.turns.append(turn)
        if _add_reply(environment, episode, episode.replies):
            queue.append(episode)


def begin(environment: Environment, episode: Episode) -> bool:
    """Write the conversation up to the episode's next turn, and tell whether there is one."""
    episode.messages = list(environment.start(episode.task))
    require(
        episode.messages and all(isinstance(m, dict) and {"role", "content"} <= m.keys() for m in episode.messages),
        f"{type(environment).__name__}.start must return a list of messages, each with a role and a content.",
    )
    replies = episode.replies
    return all(_add_reply(environment, episode, replies[: done + 1]) for done in range(len(replies)))


def _add_reply(environment: Environment, episode: Episode, replies: list[str]) -> bool:
    """Add the last of `replies` and the environment's answer. False ends the episode."""
    # A new list each time, because turns hold on to the prompts that they saw.
    episode.messages = [*episode.messages, {"role": "assistant", "content": replies[-1]}]
    if len(replies) >= environment.max_turns:
        return False
    try:
        answer = environment.respond(episode.task, replies)
    except Exception as error:
        where = f"{type(environment).__name__}.respond failed on task {episode.task.get('id')}"
        raise UserError(f"{where}: {error!r}. It must cope with any reply.") from error
    if answer is not None:
        episode.messages.append({"role": "user", "content": answer})
    return answer is not None


def score(environment: Environment, episodes: Sequence[Episode]) -> None:
    if not episodes:
        return
    for episode, result in zip(episodes, environment.score_all(episodes), strict=True):
        require(
            all(map(math.isfinite, [result.reward, *result.metrics.values()])),
            f"{type(environment).__name__}.score gave {result} on task {episode.task.get('id')}. Use finite numbers.",
        )
        episode.score = result
