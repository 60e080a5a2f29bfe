"""A tokenizer made to measure, from an environment's own text."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from rlvr_lightning.environments import Environment, Episode, Message, Task, Turn
from rlvr_lightning.environments.call_format import as_plain_text
from rlvr_lightning.errors import UserError
from rlvr_lightning.rollout.loop import unroll
from rlvr_lightning.rollout.players import Player, RandomPlayer, SolverPlayer

END = "<|end|>"
SPECIAL = [END, "<|system|>", "<|user|>", "<|assistant|>"]
TEMPLATE = (
    "{% for message in messages %}<|{{ message['role'] }}|>{{ message['content'] }}"
    "{{ '<|end|>' if message['role'] == 'assistant' else '' }}{% endfor %}"
    "{{ '<|assistant|>' if add_generation_prompt else '' }}"
)
# A word, or any other single character, with the white space before it. No token spans two digits or two cells.
PIECE = r"\s?\p{L}+|\s?\S|\s"
TAG = re.compile(r"</?[A-Za-z_]{1,32}>")
MAX_TAGS = 32
MIN_SIZE = 256 + len(SPECIAL) + MAX_TAGS


class _Silent(Player):
    """Its empty replies draw the environment's corrections."""

    def reply(self, environment: Environment, episodes: Sequence[Episode]) -> list[Turn]:
        return [Turn(episode.messages, "") for episode in episodes]


def texts_of(environment: Environment, tasks: Sequence[Task]) -> list[str]:
    """What the environment and its own players say on these tasks."""
    texts = []
    for player in _Silent(), SolverPlayer(), RandomPlayer():
        episodes = [Episode(task, seed) for seed, task in enumerate(tasks)]
        with suppress(*(() if isinstance(player, _Silent) else (UserError,))):  # solve and guess are optional
            unroll(environment, player, episodes)
        texts += [text for episode in episodes for text in texts_in(episode.messages)]
    return texts


def texts_in(messages: Sequence[Message]) -> list[str]:
    """With the tools and their calls in the plain format."""
    tools = messages[0].get("tools", ()) if messages else ()
    return [message["content"] for message in as_plain_text(messages, tools)]


def train_tokenizer(texts: Sequence[str], size: int) -> Any:
    """Byte-level BPE of at most `size` tokens, so that any text can be encoded. The commonest tags are one token."""
    tags = [tag for tag, _ in Counter(tag for text in texts for tag in TAG.findall(text)).most_common(MAX_TAGS)]
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(PIECE), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size - len(tags),
        special_tokens=SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([part for text in texts for part in TAG.split(text)], trainer)
    core.add_tokens([AddedToken(tag, normalized=False) for tag in tags])  # not special: a server would drop them
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=END, pad_token=END, chat_template=TEMPLATE)
