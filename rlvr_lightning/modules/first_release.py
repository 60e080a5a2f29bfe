"""Names that subclasses written for the first release use. Nothing here is needed to write a new one."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

from torch import Tensor

from rlvr_lightning.engine.scoring import Trace

if TYPE_CHECKING:
    from rlvr_lightning.modules.learner import Learner


class FirstReleaseNames:
    """A mix-in of `Learner`."""

    metrics: dict[str, float]
    """What is put here in a step is logged under `train/`. Use `self.log`."""

    def cut(self, traces: Sequence[Trace]) -> list[list[int]]:
        """Use `split_into_micro_batches`."""
        learner = cast("Learner", self)
        batches = learner.split_into_micro_batches(traces, keep_open=False)
        self.metrics["tokens/trained"] = learner.count_tokens(batches)
        return [batch.indices for batch in batches]

    def update(self, batches: Sequence[Any], loss_of: Callable[[Any], Tensor], last: bool = True) -> None:
        """Use `optimize`."""
        self.metrics.update(cast("Learner", self).optimize(batches, loss_of, last).metrics())

    def finish(self, **outputs: Any) -> dict[str, Any]:
        """Use `log_step`."""
        return cast("Learner", self).log_step({}, **outputs)

    def _clear_added_metrics(self) -> None:
        self.metrics = defaultdict(float)

    def _with_added_metrics(self, metrics: dict[str, float]) -> dict[str, float]:
        self.metrics.update(metrics)
        return dict(self.metrics)
