"""rlvr-lightning pipeline"""

import argparse

from rlvr_lightning.commands.parsing import hide_loading_bars
from rlvr_lightning.commands.printing import show
from rlvr_lightning.usage import COMMANDS
from rlvr_lightning.workflows import pipeline
from rlvr_lightning.workflows.overrides import from_flags
from rlvr_lightning.workflows.pipelines import StageStopped

EPILOG = """\
Any other option is a setting. --trainer.max_steps 5 goes to every stage that has that setting, and
--sft.trainer.max_steps 5 to the stage named sft."""


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "rlvr-lightning pipeline", description=COMMANDS["pipeline"], epilog=EPILOG, allow_abbrev=False
    )
    parser.add_argument("--config", "-c", required=True, help="A file of stages: a path, or a shipped config's name.")
    parser.add_argument("--output", required=True, help="A new folder, or that of an earlier attempt.")
    return parser


def main(argv: list[str]) -> int:
    hide_loading_bars()
    given, flags = parser().parse_known_args(argv)
    try:
        show(pipeline(given.config, given.output, from_flags(flags), listener=show))
    except StageStopped as stop:
        return stop.exit_code
    return 0
