"""Between chat messages and token ids."""

import re
from collections.abc import Sequence
from datetime import date
from functools import lru_cache
from typing import Any

from jinja2 import TemplateError

from rlvr_lightning.engine.scoring import Span
from rlvr_lightning.engine.tree import Ids
from rlvr_lightning.environments import Message, Turn
from rlvr_lightning.errors import UserError, brief, require

PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message['role'] | capitalize }}:\n{{ message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '' }}{{ '\\n\\n' }}{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt else '' }}"
)
THINK = "<think>"
NOW = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


class Chat:
    """A tokenizer and its chat template. The template is mended in place, so that an exported model uses the same."""

    def __init__(self, tokenizer: Any, stop_ids: int | Sequence[int] | None = None) -> None:
        self.tokenizer = tokenizer
        self.date = date.today()
        self._render = lru_cache(2048)(self._apply_template)
        self.encode = lru_cache(2048)(lambda text: tuple(tokenizer.encode(text, add_special_tokens=False)))
        self._decode = lru_cache(2048)(lambda ids: tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))
        tokenizer.chat_template = tokenizer.get_chat_template() if tokenizer.chat_template else PLAIN_TEMPLATE
        question = (("user", "Question"),)
        prompt = self._apply_template(question)
        if tokenizer.encode("a")[:1] == [tokenizer.bos_token_id] and not prompt.startswith(tokenizer.bos_token):
            tokenizer.chat_template = "{{ bos_token }}" + tokenizer.chat_template
        try:
            self.has_system = "Rules" in self._apply_template((("system", "Rules"), *question))
        except UserError:
            self.has_system = False

        opens = prompt.rstrip().endswith(THINK)
        self.opener = prompt[prompt.rindex(THINK) :] if opens else ""
        """What the template itself writes of a reply."""

        closing = self._apply_template((*question, ("assistant", "Answer")), False).rpartition("Answer")[2]
        special = {i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.end_id = next((i for i in self.encode(closing) if i in special), tokenizer.eos_token_id)
        require(self.end_id is not None, "The tokenizer has no token that ends a reply. Give it an eos_token.")
        others = [stop_ids] if isinstance(stop_ids, int) else stop_ids or []
        self.stop_ids = frozenset({self.end_id, tokenizer.eos_token_id, *others} - {None})

    def set_date(self, day: date) -> None:
        """Some templates write today's date. A run keeps its first day, or a resume would change its prompts."""
        self.date = day
        self._render.cache_clear()

    def _apply_template(self, pairs: tuple[tuple[str, str], ...], to_reply: bool = True) -> str:
        messages = [{"role": role, "content": content} for role, content in pairs]
        # transformers hands a template no function of ours, so the date goes into its text.
        template = NOW.sub(
            lambda call: f"{call[1]}{self.date.strftime(call[2])}{call[1]}", self.tokenizer.chat_template
        )
        try:
            return self.tokenizer.apply_chat_template(
                messages, chat_template=template, tokenize=False, add_generation_prompt=to_reply
            )
        except TemplateError as error:
            roles = ", ".join(role for role, _ in pairs)
            raise UserError(f"The model's chat template refuses the roles {roles}: {brief(error)}") from error

    def adapt(self, messages: list[Message]) -> list[Message]:
        """Where the template has no system role, move the system text into the first user message."""
        if self.has_system or messages[0]["role"] != "system":
            return messages
        return [{"role": "user", "content": "\n\n".join(m["content"] for m in messages[:2])}, *messages[2:]]

    def render(self, messages: list[Message]) -> str:
        return self._render(tuple((message["role"], message["content"]) for message in self.adapt(messages)))

    def context(self, messages: list[Message], previous: Turn | None = None) -> Ids:
        """The ids that a reply to `messages` follows.

        If the text goes on from the previous turn's, so do the ids: a sampled reply need not tokenise the same again.
        """
        text = self.render(messages)
        if previous is not None and previous.ids:
            before = self.render(previous.prompt) + previous.text[len(self.opener) :]
            if text.startswith(before):
                return previous.context + self._body(previous.ids) + self.encode(text[len(before) :])
        return self.encode(text)

    def text(self, ids: Ids) -> str:
        """A reply as the environment reads it. Special tokens stay, since a tag may be one."""
        return self.opener + self._decode(self._body(ids))

    def _body(self, ids: Ids) -> Ids:
        return ids[:-1] if ids[-1] in self.stop_ids else ids

    def spans(self, messages: list[Message]) -> list[Span]:
        """A written conversation's replies, each with its stop token, in the contexts that sampling would give them."""
        spans = []
        previous = None
        for index, message in enumerate(messages):
            if message["role"] == "assistant" and index:
                body = message["content"]
                if self.opener:
                    body = body.removeprefix(self.opener if body.startswith(self.opener) else THINK)
                span = Span(self.context(messages[:index], previous), (*self.encode(body), self.end_id))
                previous = Turn(messages[:index], self.opener + body, context=span.context, ids=span.ids)
                spans.append(span)
        return spans
