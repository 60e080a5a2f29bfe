"""rlvr-lightning fit"""

from rlvr_lightning.commands.parsing import settings_of
from rlvr_lightning.commands.printing import show
from rlvr_lightning.workflows.fitting import fit_as_set


def main(argv: list[str]) -> int:
    result = fit_as_set(settings_of("fit", argv))
    show(result)
    return 128 + result.signal if result and result.signal else 0
