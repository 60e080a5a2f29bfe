"""Well-formed Tic-Tac-Toe from a model that cannot play it, the same for both sides of the speed benchmark.

The model does all its work, and each token that it draws is then replaced by the script's. The script stands for a
policy part-way through RL: it has one habitual best move for a board, and one time in five plays any free cell.
"""

from typing import Any

from rlvr_lightning.engine.sampling import Draws
from rlvr_lightning.environments.game import replay
from rlvr_lightning.rollout.model_player import ModelPlayer
from rlvr_lightning.seeds import derive, seeded

EXPLORATION = 0.2


def install() -> None:
    scripts: dict[int, tuple[int, ...]] = {}  # by the seed of the request
    reply, draw = ModelPlayer.reply, Draws.draw

    def scripted_reply(player: ModelPlayer, environment: Any, episodes: Any) -> Any:
        for episode in episodes:
            task, replies = episode.task, episode.replies
            rng = seeded(episode.seed, len(replies), "script")
            text = environment.solve(task, replies, seeded(replay(task, replies).board))
            if rng.random() < EXPLORATION:
                move = environment.guess(task, replies, rng)
                text = "<think>This cell is free, so I will try it.</think>" + move.partition("</think>")[2]
            scripts[derive(episode.seed, len(replies))] = (*player.chat.encode(text), player.chat.end_id)
        return reply(player, environment, episodes)

    def scripted_draw(draws: Draws, logits: Any, members: Any) -> None:
        draw(draws, logits, members)
        for index in (index for row in members for index in row):
            if script := scripts.get(draws.requests[index].seed):  # the start-up probe has none
                ids = draws.samples[index].ids
                ids[-1] = script[len(ids) - 1]

    ModelPlayer.reply, Draws.draw = scripted_reply, scripted_draw
