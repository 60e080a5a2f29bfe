"""A player behind an OpenAI-compatible endpoint."""

import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any
from urllib.parse import urlsplit

from rlvr_lightning.environments import Environment, Episode, Message, Turn
from rlvr_lightning.errors import UserError, import_extra, log, printable, require
from rlvr_lightning.rollout.players import Player

SHORTEST_SECRET = 8  # a shorter key is a local server's placeholder; blanking it would garble replies


class EndpointPlayer(Player):
    """Asks a server for each reply, through the chat completions API.

    Args:
        base_url: The API's address, such as http://127.0.0.1:8000/v1.
        model: The server's name for the model.
        api_key_env: The name of the environment variable that holds the key. A local server may need none.
        max_new_tokens: The limit on a reply, with any hidden reasoning.
        temperature: Of the sampling. Without it, the server chooses.
        concurrency: The most requests under way at once.
        retries: Further tries after a rate limit, a server error, a time-out or an empty reply.
        timeout: Seconds to wait for each try.
    """

    def __init__(
        self,
        base_url: str,
        model: str,
        api_key_env: str = "OPENAI_API_KEY",
        max_new_tokens: int = 2048,
        temperature: float | None = None,
        concurrency: int = 8,
        retries: int = 5,
        timeout: float = 120.0,
    ) -> None:
        require(_is_address(base_url), "base_url must look like http://127.0.0.1:8000/v1, with no password or query.")
        require(api_key_env.isidentifier(), "api_key_env takes the name of an environment variable, not the key.")
        require(min(max_new_tokens, concurrency) >= 1, "max_new_tokens and concurrency must be at least 1.")
        require(retries >= 0 and timeout > 0, "retries must be at least 0, and timeout above 0.")
        self.base_url = base_url
        self.model = model
        self.api_key_env = api_key_env
        self.max_new_tokens = max_new_tokens
        self.temperature = temperature
        self.concurrency = concurrency
        self.retries = retries
        self.timeout = timeout
        self._openai = import_extra("openai", "endpoint")
        self._limit_name = "max_tokens"

    def reply(self, environment: Environment, episodes: Sequence[Episode]) -> list[Turn]:
        turns = dict(self.stream(environment, episodes))
        return [turns[place] for place in range(len(episodes))]

    def stream(self, environment: Environment, episodes: Sequence[Episode]) -> Iterator[tuple[int, Turn]]:
        """Each turn as it arrives, with its episode's place. After a failure, replies under way still come first."""
        prompts = [environment.view(episode.messages) for episode in episodes]
        failures: list[UserError] = []
        stop = threading.Event()

        def ask(prompt: list[Message]) -> Turn | None:
            try:
                return None if stop.is_set() else self._ask(client, prompt)
            except UserError as error:
                failures.append(error)
                stop.set()
                return None

        # The client holds the key, so it lives only for this call.
        options = {"base_url": self.base_url, "max_retries": self.retries, "timeout": self.timeout}
        with self._openai.OpenAI(api_key=self._key() or "none", **options) as client:
            pool = ThreadPoolExecutor(self.concurrency)
            try:
                places = {pool.submit(ask, prompt): place for place, prompt in enumerate(prompts)}
                for future in as_completed(places):
                    if turn := future.result():
                        yield places[future], turn
            finally:
                pool.shutdown(wait=False, cancel_futures=True)
        if failures:
            raise failures[0]

    def _ask(self, client: Any, prompt: list[Message]) -> Turn:
        for _ in range(self.retries + 1):
            try:
                turn = self._read(prompt, self._request(client, prompt))
            except (self._openai.OpenAIError, AttributeError, LookupError, TypeError, ValueError) as error:
                problem = self._explain(error)
                break
            if turn.text or turn.cut_off:
                return turn
        else:
            log.warning("The endpoint keeps giving an empty reply to one prompt. It is scored as it is.")
            return turn
        raise UserError(f"The endpoint {self.base_url} {problem}")  # unchained: the server's error may quote the key

    def _request(self, client: Any, prompt: list[Message]) -> Any:
        name = self._limit_name
        options: dict[str, float] = {name: self.max_new_tokens}
        if self.temperature is not None:
            options["temperature"] = self.temperature
        try:
            return client.chat.completions.create(model=self.model, messages=prompt, **options)
        except self._openai.BadRequestError as error:
            # Some local servers know only the older name, and OpenAI's reasoning models only the newer.
            if name != "max_tokens" or "max_completion_tokens" not in str(error):
                raise
        self._limit_name = "max_completion_tokens"
        return self._request(client, prompt)

    def _read(self, prompt: list[Message], response: Any) -> Turn:
        choice = response.choices[0]
        text = (choice.message.content or "").strip()
        thought = getattr(choice.message, "reasoning_content", None) or getattr(choice.message, "reasoning", None)
        if thought and "<think>" not in text.lower():
            text = f"<think>{thought.strip()}</think>\n{text}"
        tokens = int(getattr(response.usage, "completion_tokens", None) or 0)
        return Turn(prompt, self._hide_key(text), tokens, cut_off=choice.finish_reason == "length")

    def _explain(self, error: Exception) -> str:
        openai = self._openai
        name = self.api_key_env
        if isinstance(error, openai.AuthenticationError | openai.PermissionDeniedError):
            return f"refused the key in {name}. Check it." if self._key() else f"wants a key. Set {name}."
        if isinstance(error, openai.APITimeoutError):
            return f"did not answer within {self.timeout:g} seconds. Raise timeout, or lower concurrency."
        if isinstance(error, openai.APIConnectionError):
            return "cannot be reached. Start the server, or check base_url."
        if not isinstance(error, openai.APIStatusError):
            return "did not answer with a chat completion. Check base_url, which usually ends in /v1."
        status = error.status_code
        said = printable(" ".join(self._hide_key(error.message).split())[:300])
        fix = "Try again later, or lower concurrency" if status == 429 or status >= 500 else "Check the settings"
        return f"failed with status {status} for the model {self.model!r} ({said}). {fix}."

    def _key(self) -> str:
        key = os.environ.get(self.api_key_env, "").strip()
        require(key.isascii() and key.isprintable(), f"{self.api_key_env} holds characters that no key has. Check it.")
        return key

    def _hide_key(self, text: str) -> str:
        key = self._key()
        return text.replace(key, "[key]") if len(key) >= SHORTEST_SECRET else text


def _is_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        plain = url.isprintable() and "@" not in parts.netloc and not parts.query
        return plain and parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
