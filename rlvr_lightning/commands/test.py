"""rlvr-lightning test"""

from rlvr_lightning.commands.parsing import settings_of
from rlvr_lightning.commands.printing import show
from rlvr_lightning.workflows.validating import validate_as_set


def main(argv: list[str]) -> None:
    show(validate_as_set(settings_of("test", argv)))
