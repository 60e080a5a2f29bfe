"""rlvr-lightning init-model"""

from rlvr_lightning.commands.parsing import settings_of
from rlvr_lightning.commands.printing import show
from rlvr_lightning.workflows.initializing import Size, init_model


def main(argv: list[str]) -> None:
    settings = settings_of("init-model", argv)
    size = Size(**settings.config.size.as_dict())
    show(init_model(settings.data, settings.config.output, size))
