"""One vLLM server, by its own routes."""

import json
import os
import secrets
import threading
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from typing import Any, NamedTuple
from urllib import request as http
from urllib.error import HTTPError

from rlvr_lightning.engine.samplers.base import Request, Sample
from rlvr_lightning.errors import brief

QUICK_SECONDS = 30  # for a question that takes no work
INITIAL_LABEL = "default"  # vLLM's label for the weights that it started with
# The server fills in whatever is left unset from the model's generation config.
NO_PENALTIES = {"min_p": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}


class ServerFault(Exception):
    """The server did not do as it was asked. `status` is None if it gave no answer at all."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Weights(NamedTuple):
    """One version, on disk."""

    label: str  # a digest of the tensors. It is also the name of an adapter.
    folder: Path
    is_adapter: bool


class Server:
    def __init__(self, address: str, timeout: float) -> None:
        self.address = address
        self.timeout = timeout
        self.name = ""  # of its base model
        self.fault: str | None = None  # why it is left out
        self.lock = threading.Lock()  # held while its weights change
        self.loading: Path | None = None
        self._opener = http.build_opener(http.ProxyHandler({}))

    def call(self, route: str, body: dict[str, Any] | None = None) -> Any:
        """POST the body, or with none GET. Returns the answer if that is JSON."""
        headers = {"Content-Type": "application/json"}
        request = http.Request(self.address + route, None if body is None else json.dumps(body).encode(), headers)
        if key := os.environ.get("VLLM_API_KEY"):
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        seconds = min(self.timeout, QUICK_SECONDS) if body is None else self.timeout
        try:
            with self._opener.open(request, timeout=seconds) as response:
                return json.load(response) if response.headers.get_content_type() == "application/json" else None
        except HTTPError as error:
            raise ServerFault(f"it answered {route} with {error.code}: {_message(error)}", error.code) from error
        except (OSError, HTTPException, ValueError) as error:
            raise ServerFault(f"it did not answer {route} ({brief(error)})") from error

    def models(self) -> list[str]:
        """Its base model, and then its adapters."""
        try:
            return [model["id"] for model in self.call("/v1/models")["data"]]
        except (KeyError, TypeError) as error:
            raise ServerFault("it is not a vLLM server") from error

    def label(self) -> str:
        """Of its base model's weights. The engine itself answers, so a hung one shows."""
        return self.call("/weight_info")["weight_version"]

    def has_weights(self, label: str, is_adapter: bool) -> bool:
        base_label = self.label()
        models = self.models()
        if self.name not in models:
            raise ServerFault(f"it no longer serves {self.name}")
        return label in models if is_adapter else label == base_label

    def load(self, weights: Weights) -> None:
        self.loading = weights.folder
        try:
            self._load_adapter(weights) if weights.is_adapter else self._load_all(weights)
        finally:
            self.loading = None

    def _load_adapter(self, weights: Weights) -> None:
        """vLLM keeps each adapter's cache apart, so replies under way can finish with the one before."""
        self.call("/v1/load_lora_adapter", {"lora_name": weights.label, "lora_path": str(weights.folder)})
        self.call("/reset_prefix_cache", {})

    def _load_all(self, weights: Weights) -> None:
        """Replies under way wait, have their contexts computed again, and go on under the new weights."""
        unfinished = f"loading-{secrets.token_hex(8)}"  # no reply that carries this is accepted
        self.call("/pause?mode=keep", {})
        try:
            self.call("/update_weight_version", {"new_version": unfinished})
            self.call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(weights.folder)}})
            if not self.call("/reset_prefix_cache?reset_running_requests=true", {})["success"]:
                raise ServerFault("it did not reset its prefix cache")
            if self.label() != unfinished:
                raise ServerFault("it restarted while it took new weights, or another run is using it")
            self.call("/update_weight_version", {"new_version": weights.label})
        finally:
            self.call("/resume", {})

    def unload_adapter(self, label: str) -> None:
        with suppress(ServerFault):  # it may have restarted since
            self.call("/v1/unload_lora_adapter", {"lora_name": label})

    def complete(self, request: Request, adapter: str | None) -> tuple[Sample, list[str]]:
        """A reply, and the labels of the weights that wrote it."""
        body = {
            "model": adapter or self.name,
            "prompt": request.context,
            "max_tokens": request.limit,
            "seed": request.seed,
            "temperature": request.temperature,
            "top_k": request.truncation.top_k,
            "top_p": request.truncation.top_p,
            **NO_PENALTIES,
            "watermarking": False,
            "stop_token_ids": sorted(request.stop_ids),
            "ignore_eos": True,
            "logprobs": 0 if request.temperature else None,
            "return_token_ids": True,
            "return_weight_versions": True,
        }
        answer = self.call("/v1/completions", body)
        try:
            (choice,) = answer["choices"]
            ids = choice["token_ids"]
            logprobs = choice["logprobs"]["token_logprobs"] if request.temperature else []
            labels = [adapter] if adapter else [span["version"] for span in choice["weight_versions"]]
            is_complete = len(ids) == request.limit or ids[-1] in request.stop_ids
        except (IndexError, KeyError, TypeError, ValueError) as error:
            raise ServerFault("its reply lacks ids or their weights' version, which need vLLM 0.35 or later") from error
        if not is_complete:
            raise ServerFault(f"it ended a reply early, after {len(ids)} tokens ({choice.get('finish_reason')})")
        # The server gives no entropy. A sampled token's surprise is an unbiased estimate of it.
        return Sample(ids, logprobs, entropy=-sum(logprobs)), labels


def _message(error: HTTPError) -> str:
    try:
        return str(json.load(error)["error"]["message"])[:300]
    except (OSError, HTTPException, KeyError, TypeError, ValueError):
        return str(error.reason)
