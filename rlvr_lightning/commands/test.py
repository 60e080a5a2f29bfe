"""rlvr-lightning test"""

from rlvr_lightning.commands import validate


def main(argv: list[str]) -> None:
    validate.main(argv, "test")
