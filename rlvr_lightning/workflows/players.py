"""The options that choose a player, for collect, validate and test."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

import torch
from jsonargparse import ArgumentParser

from rlvr_lightning.callbacks.progress import LINE_SECONDS
from rlvr_lightning.errors import require
from rlvr_lightning.rollout.endpoint import EndpointPlayer
from rlvr_lightning.rollout.players import Player, RandomPlayer, SolverPlayer
from rlvr_lightning.workflows.settings import Settings


def add_player_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--player",
        type=Literal["solver", "random", "model", "endpoint"] | None,
        help="Who replies. By default the endpoint if there is one, or else the model (collect: the solver, "
        "unless there is a --ckpt_path).",
    )
    parser.add_argument("--endpoint.base_url", type=str | None, help="Such as http://127.0.0.1:8000/v1.")
    parser.add_argument("--endpoint.model", type=str | None, help="The server's name for the model.")
    parser.add_class_arguments(EndpointPlayer, "endpoint", skip={"base_url", "model"}, instantiate=False)


def player_name(settings: Settings, has_checkpoint: bool = False) -> str:
    config = settings.config
    if config.player:
        return config.player
    if config.endpoint.base_url or config.endpoint.model:
        return "endpoint"
    return "solver" if settings.command == "collect" and not (has_checkpoint or settings.checkpoint) else "model"


def other_player(settings: Settings) -> Player:
    """The chosen player, where it is not the model."""
    name = player_name(settings)
    endpoint = settings.config.endpoint
    if name != "endpoint":
        return SolverPlayer() if name == "solver" else RandomPlayer()
    require(endpoint.base_url and endpoint.model, "An endpoint needs both --endpoint.base_url and --endpoint.model.")
    return EndpointPlayer(**endpoint.as_dict())


@contextmanager
def open_player(settings: Settings, temperature: float) -> Iterator[Player]:
    if player_name(settings) != "model":
        yield other_player(settings)
        return
    module = settings.loaded_module()
    with (
        torch.autocast(module.device.type, torch.bfloat16, enabled=settings.precision == "bf16-mixed"),
        module.player(temperature) as player,
    ):
        yield player


def progress_lines() -> Callable[[int, int], None]:
    last = time.monotonic()

    def show(done: int, total: int) -> None:
        nonlocal last
        if time.monotonic() - last >= LINE_SECONDS:
            last = time.monotonic()
            print(f"episode {done}/{total}", flush=True)

    return show
