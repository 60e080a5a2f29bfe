"""rlvr-lightning check"""

from rlvr_lightning.commands.parsing import settings_of
from rlvr_lightning.workflows import check


def main(argv: list[str]) -> None:
    settings = settings_of("check", argv)
    print(check(data=settings.data, module=settings.module, tasks=settings.config.tasks))
