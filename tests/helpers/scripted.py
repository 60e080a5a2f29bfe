"""Players that say what a test tells them to."""

from tiny import Letters

from rlvr_lightning.engine.samplers import Sample
from rlvr_lightning.environments import Episode, Turn
from rlvr_lightning.rollout import loop
from rlvr_lightning.rollout.players import Player, seen
from rlvr_lightning.rollout.rollouts import ModelPlayer, SamplingParams


class Says:
    """A sampler that gives these ids, one reply after another."""

    version = 0

    def __init__(self, replies):
        self.replies = list(replies)

    def submit(self, request):
        return 0

    def advance(self):
        return {0: Sample(list(self.replies.pop(0)))}


class Texts(Player):
    """Each episode gets these replies in turn, and then the last one again."""

    def __init__(self, *texts):
        self.texts = texts

    def reply(self, environment, episodes):
        return [Turn(seen(environment, e), self.texts[min(len(e.turns), len(self.texts) - 1)]) for e in episodes]


class ThreeTurns(Letters):
    def respond(self, task, replies):
        return "again"


def play(chat, sampler, environment, task=None):
    player = ModelPlayer(sampler, chat, SamplingParams(999, 99_999))
    return loop.play(environment, player, [Episode(task or {"number": 7})])[0]


def play_texts(environment, *texts, task=None):
    return loop.play(environment, Texts(*texts), [Episode({"id": "t", **(task or {})})])[0]
