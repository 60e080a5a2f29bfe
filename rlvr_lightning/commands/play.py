"""rlvr-lightning play"""

import math
from functools import partial
from typing import Any

from jsonargparse import ArgumentParser

from rlvr_lightning.commands.validate import prepare_data
from rlvr_lightning.environments import Task
from rlvr_lightning.errors import import_extra, require
from rlvr_lightning.workflows.settings import Settings


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--host", type=str, default="127.0.0.1", help="0.0.0.0 opens the page to your network.")
    parser.add_argument("--port", type=int | None, help="By default, the first free one from 7860.")
    parser.add_argument("--temperature", type=float, default=0.0, help="0 is greedy, as in evaluation.")


def main(argv: list[str]) -> None:
    settings = Settings("play", argv, add_arguments)
    port = settings.config.port
    require(port is None or 0 < port < 2**16, "--port must be from 1 to 65535.")
    page = load_page(settings)
    from rlvr_lightning.pages.serving import serve

    print(f"Open {serve(page, settings.config.host, port)} in your browser. Ctrl-C stops the server.", flush=True)
    page.block_thread()


def load_page(settings: Settings, tasks: list[Task] | None = None) -> Any:
    """The page for the settings' environment, with the model loaded. `tasks` stand in for the dev set."""
    config = settings.config
    require(0 <= config.temperature < math.inf, "--temperature must be 0 or more.")
    require(
        config.get("data") is not None,
        "Name the task too: give --ckpt_path, a run's config.yaml as --config, or a class as in "
        "--data TicTacToeDataModule.",
    )
    import_extra("gradio", "play")
    from rlvr_lightning.pages.host import Host
    from rlvr_lightning.pages.serving import OWN_PAGES, build

    data = settings.data
    if tasks:
        data.dev_tasks = tasks
    if draws := not isinstance(data.environment, tuple(OWN_PAGES)):
        prepare_data(settings)
    limit = settings.build("eval").max_new_tokens
    player = partial(settings.loaded_module().player, config.temperature, limit)
    return build(Host(data.environment, player, data.dev_tasks if draws else ()))
