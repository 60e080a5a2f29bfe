"""rlvr-lightning score"""

import json

from rlvr_lightning.commands.parsing import settings_of
from rlvr_lightning.commands.printing import print_scores
from rlvr_lightning.workflows import score
from rlvr_lightning.workflows.restoring import find_dev_set


def main(argv: list[str]) -> None:
    settings = settings_of("score", argv)
    find_dev_set(settings)
    result = score(settings.data, settings.config.predictions, settings.config.split)
    if settings.config.json:
        print(json.dumps(result.metrics))
    else:
        print_scores({result.split: result.metrics})
