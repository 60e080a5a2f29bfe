"""What it means for an episode when the user's code fails on it."""

from collections.abc import Sequence

from rlvr_lightning.environments.base import Episode, Outcome
from rlvr_lightning.errors import UserError, printable
from rlvr_lightning.execution.failures import Failure, Lost, Overtime, Unattributed
from rlvr_lightning.privacy.keys import masked

BACK_OFF = (0.5, 2.0, 8.0)  # seconds before each new try, after a service has failed


class EpisodeError(UserError):
    """An environment or a reward has failed on some episodes. A run can go on."""

    def __init__(self, message: str, details: str = "", outcome: Outcome = Outcome.BROKE_CHECKER) -> None:
        super().__init__(printable(masked(message)))
        self.details = printable(masked(details))  # the traceback
        self.outcome = outcome
        self.failure: Failure | None = None  # set where another try has yet to be made

    @classmethod
    def of(cls, error: BaseException, method: str, episodes: Sequence[Episode]) -> "EpisodeError":
        """For whatever `method` raised."""
        if isinstance(error, EpisodeError):
            return error
        failure = Failure.of(error)
        cause = failure.cause
        advice = " Make it faster, or raise --data.time_limit." if isinstance(error, Overtime) else ""
        message = f"{method} failed on {tasks_of(episodes)}: {cause.rstrip('.')}.{advice}"
        made = cls(message, failure.details, outcome_of(failure))
        made.failure = failure
        return made


def outcome_of(failure: Failure) -> Outcome:
    if isinstance(failure, Unattributed):
        return Outcome.NOT_JUDGED
    return Outcome.SERVICE_FAILED if failure.is_outage or isinstance(failure, Lost) else Outcome.BROKE_CHECKER


def tasks_of(episodes: Sequence[Episode]) -> str:
    names = list(dict.fromkeys(str(episode.task.get("id")) for episode in episodes))
    return f"task {names[0]}" if len(names) == 1 else f"the batch of {len(names)} tasks that starts with {names[0]}"
