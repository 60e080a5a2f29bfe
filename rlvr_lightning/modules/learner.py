"""What every algorithm shares: micro-batches, the optimizer and its schedule, and logging a step."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from rlvr_lightning.arguments import inherited
from rlvr_lightning.engine.blueprint import trainable_parameters
from rlvr_lightning.engine.policy import Policy
from rlvr_lightning.engine.ranks import from_all_ranks
from rlvr_lightning.engine.scoring import Batch, Span, Trace
from rlvr_lightning.engine.sharding import gathered, local
from rlvr_lightning.engine.vision import tower_parameters
from rlvr_lightning.environments import Task
from rlvr_lightning.errors import log, memory_advice, require
from rlvr_lightning.modules import loops, trainer_flags
from rlvr_lightning.modules.first_release import FirstReleaseNames
from rlvr_lightning.modules.model import ModelModule
from rlvr_lightning.modules.muon import embeddings
from rlvr_lightning.modules.optimizers import RateSchedule, build_optimizer, decay_curve
from rlvr_lightning.modules.step import OptimizerStep
from rlvr_lightning.modules.strategy import FullySharded

MAX_SKIPPED = 5

AnyBatch = TypeVar("AnyBatch")


class Learner(FirstReleaseNames, ModelModule):
    """Turns losses into updates. One step of the trainer is one batch, however many passes or updates it takes.

    Args:
        learning_rate: The peak rate.
        warmup_steps: Steps over which the rate rises to its peak.
        schedule: How the rate falls after the warm-up.
        decay_steps: Steps over which it falls. It stands apart from max_steps so that a run can be extended.
        final_rate_share: The share of the peak at which the rate then stays.
        optimizer: An optimizer class's import path, such as torch.optim.Muon or bitsandbytes.optim.AdamW8bit.
        optimizer_args: Its other arguments. Weight decay is 0 unless set here.
        max_grad_norm: Gradients are scaled down to this norm. Null leaves them as they are.
        micro_batch_tokens: Tokens computed in one backward pass. It sets the memory, and does not change the gradient.
            By default 1024 on a CPU, and on a GPU what it can spare.
    """

    def __init__(
        self,
        model_name_or_path: str,
        learning_rate: float = 1e-5,
        warmup_steps: int = 0,
        schedule: Literal["constant", "linear", "cosine"] = "constant",
        decay_steps: int = 0,
        final_rate_share: float = 0.1,
        optimizer: str = "torch.optim.AdamW",
        optimizer_args: dict[str, Any] | None = None,
        max_grad_norm: float | None = 1.0,
        micro_batch_tokens: int | None = None,
        *,  # those of ModelModule
        max_new_tokens: int = 256,
        max_episode_tokens: int | None = None,
        lora_rank: int = 0,
        lora_alpha: float = 32.0,
        lora_targets: list[str] | str | None = None,
        adapter: str | None = None,
        quantization: Literal["nf4", "int8"] | None = None,
        activation_checkpointing: bool = False,
        sample_batch_size: int = 512,
        token_tree: bool = True,
        trust_remote_code: bool = False,
        sampler: str = "tree",
        cache_gib: float | None = None,
        compile_decoding: bool = False,
        chat_template_kwargs: dict[str, Any] | None = None,
        vllm_servers: list[str] | str | None = None,
        vllm_options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(**inherited(ModelModule, locals()))
        require(0 <= learning_rate < math.inf, "--model.learning_rate must be a number, 0 or more.")
        require(warmup_steps >= 0, "--model.warmup_steps must be 0 or more.")
        require(schedule == "constant" or decay_steps > 0, f"A {schedule} schedule needs --model.decay_steps.")
        require(max_grad_norm is None or max_grad_norm > 0, "--model.max_grad_norm must be above 0, or null.")
        require(micro_batch_tokens is None or micro_batch_tokens >= 1, "--model.micro_batch_tokens must be at least 1.")
        self.automatic_optimization = False
        self.learning_rate = learning_rate
        self.warmup_steps = warmup_steps
        self.schedule = schedule
        self.decay_steps = decay_steps
        self.final_rate_share = final_rate_share
        self.optimizer_name = optimizer
        self.optimizer_args = optimizer_args or {}
        self.max_grad_norm = max_grad_norm
        self.micro_batch_tokens = micro_batch_tokens
        self._skipped_in_a_row = 0
        self._start_step()

    # What a `training_step` is made of.

    def split_into_micro_batches(self, traces: Sequence[Trace], keep_open: bool = True) -> Sequence[Batch]:
        """This rank's share of a step's episodes. Give each batch to `self.policy`, in order, within `optimize`."""
        own = range(len(traces))[self._share_of(traces)]
        # FSDP's ranks must all take the same passes in the same order, and open prefixes would set them apart.
        keep_open = keep_open and not self._is_sharded
        assert self.micro_batch_tokens
        batches = self.policy.micro_batches([traces[index] for index in own], self.micro_batch_tokens, keep_open)
        return [replace(batch, indices=[own[index] for index in batch.indices]) for batch in batches]

    def count_tokens(self, batches: Sequence[Batch]) -> int:
        """The tokens that one pass over all ranks' batches computes. All ranks must ask."""
        return sum(from_all_ranks(sum(batch.tokens for batch in batches)))

    @torch.no_grad()
    def measure_tokens(
        self, policy: Policy, traces: Sequence[Trace], measure: Callable[[Batch], Tensor]
    ) -> list[Tensor]:
        """[reply tokens] for each episode, with no gradient. All ranks must ask: they share the work and the result.

        `measure` puts one batch through `policy`, which may be another than the one that is trained.
        """
        own = [index for index in range(len(traces))[self._share_of(traces)] if traces[index]]
        found = {}
        assert self.micro_batch_tokens
        with gathered(policy):
            for batch in policy.micro_batches([traces[index] for index in own], self.micro_batch_tokens) if own else ():
                lengths = [sum(len(span.ids) for span in trace) for trace in batch.traces]
                for index, values in zip(batch.indices, measure(batch).cpu().split(lengths), strict=True):
                    found[own[index]] = values.tolist()
        for share in from_all_ranks(found):
            found |= share
        return [torch.tensor(found.get(index, []), dtype=torch.float64) for index in range(len(traces))]

    def optimize(
        self, batches: Sequence[AnyBatch], loss_of: Callable[[AnyBatch], Tensor], last: bool = True
    ) -> OptimizerStep:
        """One update on the sum of `loss_of(batch)` over all ranks' batches. A rank may have none.

        A step may take several. Only its `last` one moves the trainer and the schedule on.
        """
        with self.timed("update"):
            own_loss = self._backward(batches, loss_of)
            gradients = self._summed_gradients()
        loss = sum(from_all_ranks(own_loss))

        (optimizer,) = self.trainer.optimizers
        learning_rate = optimizer.param_groups[0]["lr"]
        with self.timed("optimizer"):
            grad_norm = self._clip(gradients)
            if grad_norm is None:
                self._skip_update()
            else:
                self._skipped_in_a_row = 0
            if last:
                self.optimizers().step()  # type: ignore[union-attr]
                self._scheduler.step()
            else:
                optimizer.step()  # not through Lightning's wrapper, which counts its calls as steps
            optimizer.zero_grad()
        return OptimizerStep(loss, learning_rate, grad_norm)

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        """Show a part of the step to Lightning's profiler, and log its seconds as `train/time/{phase}`."""
        start = time.perf_counter()
        profiler = self.trainer.profiler  # type: ignore[attr-defined]
        with profiler.profile(f"[{type(self).__name__}].{phase}"), self._memory_advice(phase):
            yield
            if self.device.type == "cuda":
                torch.cuda.synchronize()
        self._seconds[phase] += time.perf_counter() - start

    def log_step(self, metrics: dict[str, float], **outputs: Any) -> dict[str, Any]:
        """Log each metric as `train/{name}`, and return what `on_train_batch_end` gets: `metrics`, and `outputs`."""
        self._seconds["step"] = self.step_seconds
        metrics = metrics | {f"time/{phase}": seconds for phase, seconds in self._seconds.items()}
        named = {f"train/{name}": float(value) for name, value in self._with_added_metrics(metrics).items()}
        for name, value in {**named, "step": self.global_step}.items():  # Lightning files the others under `step`
            self.log(name, torch.tensor(value, dtype=torch.float64))
        return {"metrics": named, **outputs}

    @property
    def step_seconds(self) -> float:
        """Since this step began."""
        return time.perf_counter() - self._started

    def rate(self, step: int) -> float:
        """The learning rate of a step, counted from 0."""
        if step < self.warmup_steps:
            return self.learning_rate * ((step + 1) / self.warmup_steps)  # transformers' own would waste a step at 0
        if self.schedule == "constant":
            return self.learning_rate
        share = decay_curve(self.schedule, self.decay_steps, self.final_rate_share)
        return self.learning_rate * share(step - self.warmup_steps)

    # The parts of an update.

    @property
    def _is_sharded(self) -> bool:
        return isinstance(self.trainer.strategy, FullySharded)

    def _backward(self, batches: Sequence[AnyBatch], loss_of: Callable[[AnyBatch], Tensor]) -> float:
        """Add up the gradients of this rank's batches, and return their loss."""
        strategy = self.trainer.strategy
        sharded = self._is_sharded
        scale = self.trainer.world_size if sharded else 1  # FSDP averages over ranks
        idle_passes = max(from_all_ranks(len(batches))) - len(batches) if sharded else 0
        total = torch.zeros((), device=self.device)
        with (
            strategy.block_backward_sync() if isinstance(strategy, DDPStrategy) else nullcontext(),
            nullcontext() if sharded else self.policy.same_weights(),
        ):
            for batch in batches:
                loss = loss_of(batch)
                total += loss.detach()
                self.manual_backward(loss * scale)
                self.policy.finish_backward()
            for _ in range(idle_passes):  # FSDP's ranks move in step
                outputs = self.policy([[Span((0,), (0,))]], values=True)
                self.manual_backward(torch.cat(outputs).sum() * 0)
        return total.item()

    def _summed_gradients(self) -> list[Tensor]:
        """The gradients of all ranks' batches together. Under FSDP, this rank's shards of them."""
        unused = tower_parameters(self.policy.network)
        gradients = []
        for parameter in trainable_parameters(self).values():
            if parameter in unused:
                continue
            if parameter.grad is None:  # nothing to teach is still a step, so momentum acts alike on all ranks
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(local(parameter.grad))
        if isinstance(self.trainer.strategy, DDPStrategy):
            # Not DDP's buckets: it lays them out anew after a run's first step, so a resume would round otherwise.
            for work in [dist.all_reduce(gradient, async_op=True) for gradient in gradients]:
                work.wait()
        return gradients

    def _clip(self, gradients: list[Tensor]) -> float | None:
        """Scale the gradients down to `max_grad_norm`. Returns their norm before, or None if it is not finite."""
        norm = torch.nn.utils.get_total_norm(gradients).item()
        if self._is_sharded:
            norm = math.hypot(*from_all_ranks(norm))
        if not math.isfinite(norm):
            return None
        if self.max_grad_norm and norm > self.max_grad_norm:
            torch._foreach_mul_(gradients, self.max_grad_norm / norm)
        return norm

    def _skip_update(self) -> None:
        self.trainer.optimizers[0].zero_grad()  # optimizers pass over weights that have no gradient
        self._skipped_in_a_row += 1
        log.warning(f"Step {self.global_step + 1} has a gradient that is not finite. Its update is skipped.")
        require(
            self._skipped_in_a_row < MAX_SKIPPED,
            f"{MAX_SKIPPED} gradients in a row were not finite. Resume from last.ckpt with a lower "
            "--model.learning_rate, or with --trainer.precision 32-true.",
        )

    def _memory_advice(self, phase: str) -> AbstractContextManager[None]:
        if phase == "optimizer":
            advice = (
                "Set --model.lora_rank 8, --model.optimizer bitsandbytes.optim.AdamW8bit, or --trainer.strategy fsdp."
            )
            return memory_advice("in the optimizer", advice)
        if phase in ("update", "reference"):
            lower = f"Lower --model.micro_batch_tokens (now {self.micro_batch_tokens})"
            return memory_advice("in the update", f"{lower}, or set --model.activation_checkpointing true.")
        return nullcontext()

    def _start_step(self) -> None:
        self._started = time.perf_counter()
        self._seconds: dict[str, float] = defaultdict(float)
        self._clear_added_metrics()

    # Lightning's hooks.

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage != "fit":
            return
        trainer = self.trainer
        interval = trainer.val_check_interval
        require(
            interval == 1 or (isinstance(interval, int) and interval > 0),
            "--trainer.val_check_interval is the number of steps between evaluations. Give a whole number above 0.",
        )
        require(trainer.max_steps != 0, "--trainer.max_steps must be at least 1. To score a model, use validate.")
        trainer_flags.count_in_steps(trainer, self.data)
        require(
            not (self._is_sharded and self.optimizer_name.startswith("bitsandbytes")),
            "8-bit optimizers cannot be sharded. Use --trainer.strategy ddp, or another --model.optimizer.",
        )
        # A bad name or argument fails now, before the model loads.
        build_optimizer(self.optimizer_name, self._optimizer_settings, [torch.zeros(2, 2, requires_grad=True)])
        is_given = ((self.config or {}).get("trainer") or {}).get("log_every_n_steps")
        if trainer.log_every_n_steps == trainer_flags.LIGHTNING_LOG_INTERVAL and not is_given:  # type: ignore[attr-defined]
            trainer.log_every_n_steps = 1  # type: ignore[attr-defined]  # its default suits steps of milliseconds

    @property
    def _optimizer_settings(self) -> dict[str, Any]:
        return {**self.optimizer_args, "lr": self.learning_rate}

    def configure_model(self) -> None:
        super().configure_model()
        self.micro_batch_tokens = self.micro_batch_tokens or self.device_budget.micro_batch_tokens

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        parameters = list(trainable_parameters(self).values())
        tables = embeddings(self.policy.network)
        optimizer = build_optimizer(self.optimizer_name, self._optimizer_settings, parameters, tables)
        scheduler = RateSchedule(optimizer, self.rate)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def on_train_start(self) -> None:
        (optimizer,) = self.trainer.optimizers
        for group in optimizer.param_groups:  # on resume, the saved settings would beat new ones
            group.update(self.optimizer_args)
        given = self.trainer.lr_scheduler_configs  # a subclass's `configure_optimizers` may give none
        self._scheduler: LRScheduler = given[0].scheduler if given else RateSchedule(optimizer, self.rate)
        if isinstance(self._scheduler, RateSchedule):
            self._scheduler.seek(self.global_step)

    def on_train_batch_start(self, batch: list[Task], batch_idx: int) -> None:
        loops.forget_last_step(self.trainer)
        self._start_step()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        before = checkpoint.get(self.CHECKPOINT_HYPER_PARAMS_KEY, {}).get("optimizer", self.optimizer_name)
        require(
            before == self.optimizer_name or not self.is_fitting,
            f"The checkpoint holds the state of {before}. Resume with that, or start a new run from its model/ folder.",
        )
        self._skipped_in_a_row = checkpoint.get("skipped_in_a_row", 0)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["skipped_in_a_row"] = self._skipped_in_a_row
