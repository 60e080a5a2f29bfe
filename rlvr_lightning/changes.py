"""Which options may change when a run is resumed. Each class declares its own, as `changeable`."""

from enum import Enum, auto


class Change(Enum):
    """Any option that is neither of these defines the run."""

    EXECUTION = auto()  # how the work is done, and not what comes of it. A pipeline's stage stays finished.
    TUNING = auto()  # what comes of it, yet the run is the same one


def execution(*names: str) -> dict[str, Change]:
    return dict.fromkeys(names, Change.EXECUTION)


def tuning(*names: str) -> dict[str, Change]:
    return dict.fromkeys(names, Change.TUNING)


def changeable(kind: type, change: Change | None = None) -> set[str]:
    """The options of a class and of its bases that may change, or that may change in one way."""
    declared = [pair for base in kind.__mro__ for pair in vars(base).get("changeable", {}).items()]
    return {name for name, its_own in declared if change in (None, its_own)}
