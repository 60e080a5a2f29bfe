"""What every algorithm shares: micro-batches, the optimizer and its schedule, and the step's metrics."""

import math
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any, Literal

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor
from torch.optim import Optimizer

from rlvr_lightning.engine.blueprint import trained
from rlvr_lightning.engine.scoring import Batch, Span, Trace
from rlvr_lightning.engine.sharding import local
from rlvr_lightning.engine.vision import tower_parameters
from rlvr_lightning.errors import UserError, brief, log, memory_advice, require
from rlvr_lightning.modules.model import ModelModule
from rlvr_lightning.modules.muon import MuonAndAdamW, embeddings
from rlvr_lightning.modules.strategy import FullySharded, from_all_ranks, share_of

MAX_SKIPPED = 5


class Learner(ModelModule):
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
        **kwargs: Any,
    ) -> None:
        super().__init__(model_name_or_path, **kwargs)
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
        self.metrics: dict[str, float] = defaultdict(float)  # of the current step
        self._skipped = 0

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage != "fit":
            return
        trainer = self.trainer
        require(
            isinstance(trainer.val_check_interval, int)
            and trainer.val_check_interval > 0
            or trainer.val_check_interval == 1,
            "--trainer.val_check_interval is the number of steps between evaluations. Give a whole number above 0.",
        )
        require(trainer.max_steps != 0, "--trainer.max_steps must be at least 1. To score a model, use validate.")
        require(
            trainer.max_steps > 0 or trainer.max_epochs in (-1, 1000),  # 1000 is Lightning's value for "unset"
            "Runs are counted in steps, not epochs. Set --trainer.max_steps.",
        )
        require(
            not (isinstance(trainer.strategy, FullySharded) and re.search("^bitsandbytes|Muon$", self.optimizer_name)),
            "Muon and 8-bit optimizers cannot be sharded. Use --trainer.strategy ddp, or another --model.optimizer.",
        )
        self._optimizer([torch.zeros(2, 2, requires_grad=True)])  # a bad name or argument fails before the model loads

    def _optimizer(self, parameters: Sequence[Tensor], tables: Sequence[Tensor] = ()) -> Optimizer:
        try:
            kind = resolve_name(self.optimizer_name)
            if not (isinstance(kind, type) and issubclass(kind, Optimizer)):
                raise TypeError("it is not an optimizer class")
            if kind is torch.optim.Muon:
                return MuonAndAdamW(parameters, tables, **{**self.optimizer_args, "lr": self.learning_rate})
            defaults: dict[str, Any] = {"weight_decay": 0.0} if "AdamW" in kind.__name__ else {}
            if kind in (torch.optim.Adam, torch.optim.AdamW) and "foreach" not in self.optimizer_args:
                defaults["fused"] = True
            return kind(parameters, **{**defaults, **self.optimizer_args, "lr": self.learning_rate})
        except (ImportError, AttributeError, TypeError, ValueError) as error:
            problem = f"Cannot build the optimizer {self.optimizer_name}: {brief(error)}."
            raise UserError(f"{problem} Check --model.optimizer and --model.optimizer_args.") from error

    def configure_model(self) -> None:
        super().configure_model()
        self.micro_batch_tokens = self.micro_batch_tokens or self.device_budget.micro_batch_tokens

    def configure_optimizers(self) -> Optimizer:
        return self._optimizer(list(trained(self).values()), embeddings(self.policy.network))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        before = checkpoint.get(self.CHECKPOINT_HYPER_PARAMS_KEY, {}).get("optimizer", self.optimizer_name)
        require(
            before == self.optimizer_name or not (self._trainer and self.trainer.state.fn == "fit"),
            f"The checkpoint holds the state of {before}. Resume with that, or start a new run from its model/ folder.",
        )
        self._skipped = checkpoint.get("skipped_in_a_row", 0)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["skipped_in_a_row"] = self._skipped

    def on_train_start(self) -> None:
        (optimizer,) = self.trainer.optimizers
        for group in optimizer.param_groups:  # on resume, the saved settings would beat new ones
            group.update(self.optimizer_args)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self.metrics = defaultdict(float, learning_rate=self.rate(self.global_step))
        self._started = time.perf_counter()

    def rate(self, step: int) -> float:
        """The learning rate of a step, counted from 0."""
        if step < self.warmup_steps or self.schedule == "constant":
            return self.learning_rate * min(1.0, (step + 1) / max(1, self.warmup_steps))
        done = min(1.0, (step - self.warmup_steps) / self.decay_steps)
        left = 1 - done if self.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
        return self.learning_rate * (self.final_rate_share + (1 - self.final_rate_share) * left)

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        with self._memory_advice(phase):
            yield
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        self.metrics[f"time/{phase}"] += time.perf_counter() - start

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

    def split_into_micro_batches(self, traces: Sequence[Trace], keep_open: bool = True) -> Sequence[Batch]:
        """This rank's share of a step's episodes. Give each batch to `self.policy`, in order, within `update`."""
        own = range(len(traces))[share_of(len(traces), self.global_rank, self.trainer.world_size)]
        # FSDP's ranks must all take the same passes in the same order, and open prefixes would set them apart.
        keep_open = keep_open and not isinstance(self.trainer.strategy, FullySharded)
        budget = self.micro_batch_tokens or self.device_budget.micro_batch_tokens
        batches = self.policy.micro_batches([traces[index] for index in own], budget, keep_open)
        self.metrics["tokens/trained"] = sum(from_all_ranks(sum(batch.tokens for batch in batches)))
        return [replace(batch, indices=[own[index] for index in batch.indices]) for batch in batches]

    def cut(self, traces: Sequence[Trace]) -> list[list[int]]:
        """The same as lists of indices, for a loss that scores each micro-batch's episodes on their own."""
        return [batch.indices for batch in self.split_into_micro_batches(traces, keep_open=False)]

    def update(self, batches: Sequence[Any], loss_of: Callable[[Any], Tensor], last: bool = True) -> None:
        """One optimizer step on the sum of `loss_of(batch)` over all ranks' batches. A rank may have none."""
        strategy = self.trainer.strategy
        tower = tower_parameters(self.policy.network)
        parameters = [parameter for parameter in trained(self).values() if parameter not in tower]
        sharded = isinstance(strategy, FullySharded)
        total = torch.zeros((), device=self.device)
        idle = max(from_all_ranks(len(batches))) - len(batches) if sharded else 0
        with (
            self.timed("update"),
            strategy.block_backward_sync() if isinstance(strategy, DDPStrategy) else nullcontext(),
            nullcontext() if sharded else self.policy.same_weights(),
        ):
            for batch in batches:
                loss = loss_of(batch)
                total += loss.detach()
                self.manual_backward(loss * self.trainer.world_size if sharded else loss)  # FSDP averages over ranks
                self.policy.finish_backward()
            for _ in range(idle):
                self.manual_backward(self.policy([[Span((0,), (0,))]])[0].sum() * 0)  # FSDP's ranks move in step
            for parameter in parameters:
                if parameter.grad is None:  # nothing to teach is still a step, so momentum acts alike on all ranks
                    parameter.grad = torch.zeros_like(parameter)
            gradients = [local(parameter.grad) for parameter in parameters if parameter.grad is not None]
            if isinstance(strategy, DDPStrategy):
                # Not DDP's buckets: it lays them out anew after a run's first step, so a resume would round otherwise.
                for work in [dist.all_reduce(gradient, async_op=True) for gradient in gradients]:
                    work.wait()
        self.metrics["loss"] = sum(from_all_ranks(total.item()))
        with self.timed("optimizer"):
            self._step(gradients, sharded, last)

    def _step(self, gradients: list[Tensor], sharded: bool, last: bool) -> None:
        (optimizer,) = self.trainer.optimizers
        norm = torch.nn.utils.get_total_norm(gradients).item()
        norm = math.hypot(*from_all_ranks(norm)) if sharded else norm
        if math.isfinite(norm):
            self._skipped = 0
            self.metrics["grad_norm"] = norm
            if self.max_grad_norm and norm > self.max_grad_norm:
                torch._foreach_mul_(gradients, self.max_grad_norm / norm)
        else:
            optimizer.zero_grad()  # optimizers pass over weights that have no gradient
            self._skipped += 1
            self.metrics["skipped_updates"] += 1
            log.warning(f"Step {self.global_step + 1} has a gradient that is not finite. Its update is skipped.")
            require(
                self._skipped < MAX_SKIPPED,
                f"{MAX_SKIPPED} gradients in a row were not finite. Resume from last.ckpt with a lower "
                "--model.learning_rate, or with --trainer.precision 32-true.",
            )
        for group in optimizer.param_groups:
            group["lr"] = self.metrics["learning_rate"]
        # Lightning counts calls of its wrapper as steps, so only a step's last update goes through it.
        stepper: Any = self.optimizers() if last else optimizer
        stepper.step()
        optimizer.zero_grad()

    def finish(self, **outputs: Any) -> dict[str, Any]:
        """Log the step's metrics, and hand them to the callbacks with `outputs`."""
        self.metrics["time/step"] = time.perf_counter() - self._started
        metrics = {f"train/{name}": float(value) for name, value in self.metrics.items()}
        self.trainer.callback_metrics.update({name: torch.tensor(value) for name, value in metrics.items()})
        for logger in self.loggers:  # directly, so that every step is logged under its own number
            logger.log_metrics(metrics, step=self.global_step)
        return {"metrics": metrics, **outputs}
