"""rlvr-lightning export"""

from rlvr_lightning.commands.parsing import hide_loading_bars
from rlvr_lightning.commands.printing import show
from rlvr_lightning.workflows import export
from rlvr_lightning.workflows.options import export_parser
from rlvr_lightning.workflows.settings import parse


def main(argv: list[str]) -> None:
    arguments = parse(export_parser(), argv)
    hide_loading_bars()
    show(export(**arguments.as_dict()))
