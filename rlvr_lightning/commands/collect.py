"""rlvr-lightning collect"""

from rlvr_lightning.commands.parsing import settings_of
from rlvr_lightning.commands.printing import show
from rlvr_lightning.workflows.collecting import collect_as_set


def main(argv: list[str]) -> None:
    show(collect_as_set(settings_of("collect", argv)))
