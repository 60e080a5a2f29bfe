"""The settings of `--model.vllm_options`."""

import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self
from urllib.parse import urlsplit

from rlvr_lightning.errors import UserError, require

LOOPBACK = ("127.0.0.1", "localhost", "::1")
FLAG = "--model.vllm_options"


@dataclass(frozen=True)
class ServerOptions:
    """docs/vllm.md describes them."""

    addresses: tuple[str, ...] = ()  # of running servers. With none, the run starts its own.
    program: str = "vllm"
    flags: str = ""
    devices: tuple[str, ...] = ()  # for each server that is started, its GPUs, such as "2,3"
    folder: str | None = None
    timeout: float = 600.0
    patience: float = 120.0
    tolerance: float | None = None

    @classmethod
    def of(cls, servers: list[str] | str | None, options: Mapping[str, Any] | None) -> Self:
        given = dict(options or {})
        known = [field.name for field in fields(cls)[1:]]
        for name in given:
            require(name in known, f"{FLAG} has no {name!r}. Choose from: {', '.join(known)}.")
        addresses = servers.split(",") if isinstance(servers, str) else servers or []
        devices = given.pop("devices", [])
        require(isinstance(devices, list | tuple), f"The devices of {FLAG} are a list, such as [2, 3] or ['2,3'].")
        return cls(tuple(dict.fromkeys(map(_address, addresses))), devices=tuple(map(str, devices)), **given)

    def __post_init__(self) -> None:
        for name in "timeout", "patience", "tolerance":
            value = 1 if name == "tolerance" and self.tolerance is None else getattr(self, name)
            require(isinstance(value, int | float) and value > 0, f"The {name} of {FLAG} must be a number above 0.")
        for name in "program", "folder":
            require(isinstance(getattr(self, name) or "", str | os.PathLike), f"The {name} of {FLAG} must be a path.")
        require(self.program, f"The program of {FLAG} must be a path, such as ~/vllm/bin/vllm.")
        try:
            shlex.split(self.flags)
        except (AttributeError, ValueError) as error:
            raise UserError(f"The flags of {FLAG} are one text, such as '--max-model-len 4096'.") from error
        require(
            not (self.addresses and (self.devices or self.flags)),
            f"The devices and flags of {FLAG} are for servers that the run starts. Unset them or --model.vllm_servers.",
        )
        require(
            self.folder or all(urlsplit(address).hostname in LOOPBACK for address in self.addresses),
            "A server on another machine reads new weights from a folder that both can see, under the same path. "
            f"Name one: {FLAG} '{{folder: /shared/scratch}}'",
        )


def _address(text: str) -> str:
    text = text.strip().rstrip("/").removesuffix("/v1")
    address = text if "://" in text else f"http://{text}"
    try:
        parts = urlsplit(address)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.username
    except ValueError:
        is_valid = False
    require(is_valid, "--model.vllm_servers takes addresses such as http://127.0.0.1:8000. A key goes in VLLM_API_KEY.")
    return address
