"""Modules that have moved still import by their old names, which programs and stored configs may use."""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    f"rlvr_lightning.{old}": f"rlvr_lightning.{new}"
    for old, new in {
        "checkpoints": "runs.checkpoints",
        "callbacks.card": "runs.card",
        "callbacks.export": "runs.export",
        "callbacks.folder": "runs.folder",
        "callbacks.hub": "runs.hub",
        "callbacks.scores": "runs.scores",
        "commands.loggers": "runs.loggers",
        "commands.stored": "runs.stored",
        "commands.trust": "runs.trust",
        "environments.board": "environments.tictactoe.board",
        "environments.expressions": "environments.countdown.expressions",
        "environments.game": "environments.tictactoe.game",
        "environments.game_tree": "environments.tictactoe.game_tree",
        "environments.worked": "environments.countdown.worked",
    }.items()
}


class OldNames:
    """A finder and loader for `sys.meta_path`."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])
