"""A language model in a LightningModule: loading it, playing episodes with it, and checkpoints."""

import math
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import date
from functools import cached_property, partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Literal, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy
from torch.nn.modules.module import _IncompatibleKeys
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from rlvr_lightning import __version__
from rlvr_lightning.datamodules import EnvironmentDataModule
from rlvr_lightning.engine import adapters, allocator, blueprint, loading, sharding, vision
from rlvr_lightning.engine.budget import Budget, budget_of
from rlvr_lightning.engine.fingerprints import require_same_weights, weights_digest
from rlvr_lightning.engine.policy import Policy
from rlvr_lightning.engine.ranks import failing_together, from_all_ranks
from rlvr_lightning.engine.samplers import PlainSampler, Sampler, SamplerSettings, TreeSampler
from rlvr_lightning.engine.samplers.base import WHOLE, Truncation
from rlvr_lightning.engine.samplers.vllm import VllmSampler
from rlvr_lightning.engine.servers.launching import serve_command
from rlvr_lightning.engine.servers.options import ServerOptions
from rlvr_lightning.engine.servers.pool import ServerPool
from rlvr_lightning.engine.tree.walk import checkpoint_layers
from rlvr_lightning.environments import Environment, Episode, Message, Task
from rlvr_lightning.environments.call_format import as_plain_text
from rlvr_lightning.errors import UserError, brief, memory_advice, require
from rlvr_lightning.modules import loops, trainer_flags
from rlvr_lightning.modules.evaluating import EvaluationPlan, Interrupted, log_scores
from rlvr_lightning.modules.playing import Share, play_share
from rlvr_lightning.modules.strategy import (
    AbortOnFailure,
    FullySharded,
    hide_from_ddp,
    share_of,
)
from rlvr_lightning.privacy.keys import holds_key
from rlvr_lightning.rollout import loop
from rlvr_lightning.rollout.chat import Chat
from rlvr_lightning.rollout.evaluation import Evaluation, evaluate, sample_pass_at_k
from rlvr_lightning.rollout.model_player import ModelPlayer
from rlvr_lightning.rollout.watch import FailureWatch
from rlvr_lightning.runs.checkpoints import (
    ARGUMENTS,
    FORMAT,
    KEY,
    CheckpointFiles,
    has_other_rewards,
    plain_values,
    spec_of,
    stored_arguments,
)

KEEP_SCORES = ("GreedyEval", "CollapseWarnings", "EarlyStopping", "ModelCheckpoint")  # callbacks, in their state


class ModelModule(LightningModule):
    """Holds the policy, which loads in `configure_model`.

    Args:
        model_name_or_path: A Hugging Face causal language model: a Hub id or a folder.
        max_new_tokens: The limit on one reply.
        max_episode_tokens: The limit on a prompt and its reply together. By default, the model's context length.
        lora_rank: Above 0, train a LoRA adapter of this rank and not the model's own weights.
        lora_alpha: The adapter's scale is this over its rank.
        lora_targets: Names of the layers to adapt. By default `all-linear`: all but the output head.
        adapter: A peft LoRA adapter to go on training: a Hub id or a folder.
        quantization: How to store the frozen weights under an adapter.
        activation_checkpointing: Recompute activations in the backward pass: less memory, about a third more time.
        sample_batch_size: Episodes sampled at once on one device.
        token_tree: Compute each distinct token once. False takes the plain padded path, to sample and to train.
        trust_remote_code: Run Python code that comes with the model.
        sampler: What writes the replies: tree, plain, vllm, or the import path of a Sampler class.
        cache_gib: The limit on the sampler's cache. By default, what the device can spare.
        compile_decoding: Put the sampler's decode step through torch.compile, which takes a while at the start.
        chat_template_kwargs: The chat template's own options, such as {"enable_thinking": false}.
        vllm_servers: For the sampler vllm, the addresses of running servers. With none, the run starts its own.
        vllm_options: Its other settings: program, flags, devices, folder, timeout, patience and tolerance.
    """

    policy: Policy
    device_budget: Budget
    chat: Chat

    has_value_head = False
    temperature = 1.0  # of training
    max_lag = 0

    unused_hooks: Mapping[str, str] = {}
    """Inherited methods that this algorithm never calls, each with the one to override in its place."""

    def __init__(
        self,
        model_name_or_path: str,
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
        super().__init__()
        self.save_hyperparameters(logger=False)
        for kind in type(self).__mro__:
            self.refuse_overrides(kind, vars(kind).get("unused_hooks", {}))
        require(max_new_tokens >= 1, "--model.max_new_tokens must be at least 1.")
        require(sample_batch_size >= 1, "--model.sample_batch_size must be at least 1.")
        require(lora_rank >= 0, "--model.lora_rank must be 0 (train all weights) or more.")
        require(not quantization or lora_rank or adapter, "Quantized weights are frozen. Set --model.lora_rank too.")
        require(cache_gib is None or 0 < cache_gib < math.inf, "--model.cache_gib must be a number above 0, or null.")
        require(sampler == "vllm" or not vllm_servers, "To use --model.vllm_servers, set --model.sampler vllm too.")
        self.sampler_class = None if sampler == "vllm" else _sampler_class(sampler)
        self.server_options = ServerOptions.of(vllm_servers, vllm_options) if sampler == "vllm" else None
        self.servers: ServerPool | None = None
        self._has_loaded_state = False
        self.cache_gib = cache_gib
        self.compile_decoding = compile_decoding
        self.chat_template_kwargs = chat_template_kwargs
        self.model_name_or_path = str(model_name_or_path)
        self.trust_remote_code = trust_remote_code
        self.max_new_tokens = max_new_tokens
        self.max_episode_tokens = max_episode_tokens
        self.lora_rank = lora_rank
        self.lora_alpha = lora_alpha
        self.lora_targets = lora_targets
        self.adapter = adapter
        self.quantization = quantization
        self.activation_checkpointing = activation_checkpointing
        self.token_tree = token_tree
        self.sample_batch_size = sample_batch_size
        self.tokens_computed = 0  # by this rank's sampler, in the latest `play`
        self.evaluation_plan = EvaluationPlan()
        self.evaluation: Evaluation | None = None  # the latest, for callbacks to save
        self.failures = FailureWatch()

        self.config: dict[str, Any] | None = None
        """The command's resolved settings. A run built in Python has none, and its arguments stand in."""

        self.record: dict[str, Any] | None = None
        """Our entry of a checkpoint about to be loaded, and its `state_dict`: a fully trained model needs no more."""

    def refuse_overrides(self, algorithm: type, unused: Mapping[str, str]) -> None:
        """A subclass that has its own step, or its own method in a hook's place, may call the hook itself."""
        kind = type(self)
        subclasses = [each for each in kind.__mro__ if each not in algorithm.__mro__]
        defined = {
            name for each in subclasses if not each.__module__.startswith("rlvr_lightning.") for name in vars(each)
        }
        for hook, other in unused.items():
            require(
                hook not in defined or defined & {other, "token_advantages", "assign_credit", "training_step"} - {hook},
                f"{algorithm.__name__} does not use {hook}(), so {kind.__name__}'s has no effect. Override {other}().",
            )

    @property
    def data(self) -> EnvironmentDataModule:
        """The trainer's DataModule."""
        data = getattr(self.trainer, "datamodule", None)
        if not isinstance(data, EnvironmentDataModule):
            raise UserError("Give the trainer an EnvironmentDataModule: trainer.fit(module, datamodule=...).")
        return data

    @property
    def is_fitting(self) -> bool:
        return self._trainer is not None and self.trainer.state.fn == "fit"

    @property
    def episode_limit(self) -> int:
        """The most tokens of a prompt and its reply together."""
        positions = loading.context_length(self.policy.network)
        return min(self.max_episode_tokens or positions, positions)

    def setup(self, stage: str) -> None:
        trainer_flags.refuse_unused(self.trainer)
        strategy = self.trainer.strategy
        require(
            isinstance(strategy, SingleDeviceStrategy | DDPStrategy | FullySharded)
            and not isinstance(strategy, DeepSpeedStrategy),
            f"{type(strategy).__name__} is not supported. Use --trainer.strategy ddp or fsdp; "
            "in Python, strategy='ddp' or rlvr_lightning.modules.FullySharded().",
        )
        require(
            strategy.root_device.type != "mps",
            "Apple's GPU is not supported. Set --trainer.accelerator cpu; in Python, Trainer(accelerator='cpu').",
        )
        require(
            self.trainer.precision in ("32-true", "bf16-mixed"),
            f"Precision {self.trainer.precision} would round small updates away or overflow. "
            "Set --trainer.precision to bf16-mixed or 32-true.",
        )
        require(
            self.trainer.num_nodes == 1 or not self.server_options or self.server_options.addresses,
            "Other nodes cannot reach a server that the run starts. Start your own, and set --model.vllm_servers.",
        )
        self.failures = FailureWatch()
        vars(self).pop("_example", None)
        if type(strategy.checkpoint_io) is TorchCheckpointIO:
            strategy.checkpoint_io = CheckpointFiles()

    def configure_callbacks(self) -> list[Callback]:
        callbacks: list[Callback] = [AbortOnFailure()] if self.trainer.world_size > 1 else []
        return [*callbacks, StopSampling()] if self.server_options or self.max_lag else callbacks

    def teardown(self, stage: str) -> None:
        self.stop_sampling()

    def stop_sampling(self) -> None:
        """End whatever samples apart from this thread, such as a server that the run has started."""
        if self.servers:
            self.servers.close()
        self.servers = None

    def _open_servers(self) -> ServerPool | None:
        if (options := self.server_options) is None or self.servers:
            return self.servers

        def command() -> list[str]:
            rank = adapters.rank_of(self.adapter) if self.adapter else self.lora_rank
            return serve_command(options, self.model_name_or_path, rank, self.max_lag + 1, self.trust_remote_code)

        self.servers = ServerPool(options, bool(self.lora_rank or self.adapter), self.max_lag)
        try:
            self.servers.open(command)
        except BaseException:
            self.stop_sampling()
            raise
        return self.servers

    def configure_model(self) -> None:
        self._open_servers()  # first, so that a wrong address does not wait for the model to load
        if not hasattr(self, "policy"):
            with memory_advice("while loading the model", "Set --model.lora_rank 8, and --model.quantization nf4."):
                self._build_policy()

    def _build_policy(self) -> None:
        trainer = self._trainer
        narrow = trainer.precision == "bf16-mixed" if trainer else torch.is_autocast_enabled(self.device.type)
        trains = self.is_fitting
        device = trainer.strategy.root_device if trainer else self.device
        if device.type == "cpu":
            allocator.keep_freed_memory()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self.data.seed if trainer else 0)  # every rank must draw the same adapter
            model, tokenizer = self._load(device, narrow=bool(trainer) and narrow)
        self.policy = Policy(model, self.has_value_head).to(device)
        network = self.policy.network
        self.chat = Chat(tokenizer, network.generation_config.eos_token_id, self.chat_template_kwargs)
        unused = ", ".join(self.chat.template.unused_options)
        require(self.record or not unused, f"The chat template has no {unused}. Mend --model.chat_template_kwargs.")
        self.chat.set_date(from_all_ranks(self.chat.date)[0] if trainer else self.chat.date)
        self._restore_date(self.record or {})
        self._describe(tokenizer)
        loading.warn_of_fused_experts(network, self.quantization)
        if self.token_tree:
            self.policy.use_tree(narrow, gradients=trains)
        shards = trainer.world_size if trainer and isinstance(trainer.strategy, FullySharded) else None
        self.device_budget = budget_of(network, narrow, trains, self.needs_starting_weights(), shards)
        self.policy.sampler_class = self.sampler_class
        require(
            self.policy.on_tree or not issubclass(self.sampler_class or Sampler, TreeSampler),
            "This sampler needs the token tree, and the model is on the plain path. Set --model.sampler plain.",
        )
        if self.activation_checkpointing:
            require(
                checkpoint_layers(network),
                "This model has no layers to checkpoint. Unset --model.activation_checkpointing.",
            )
        if trainer and isinstance(trainer.strategy, FullySharded):
            sharding.shard(self.policy, trainer.strategy.device_mesh["data_parallel"])
        elif trainer and isinstance(trainer.strategy, DDPStrategy):
            hide_from_ddp(self)

    def _describe(self, tokenizer: PreTrainedTokenizerBase) -> None:
        """Note what checkpoints say of the model. A resumed run may have no access to the one that it began with."""
        name = self.model_name_or_path
        if self.record:
            self._origin = self.record["origin"]
            self._tower_left_out = self.record.get("tower_left_out", False)
            processor = blueprint.processor_of(self.record["blueprint"])
        else:
            self._origin = loading.origin(name)
            has_tower = loading.has_tower(name, self.trust_remote_code)
            self._tower_left_out = has_tower and not vision.has_tower(self.policy.network.config)
            processor = vision.processor_files(name) if has_tower else {}
        self._blueprint = blueprint.describe(self.policy, tokenizer, processor)
        self._digests = {} if self.record else {"base": weights_digest(name)}
        if self.adapter and not self.record:
            self._digests["adapter"] = weights_digest(self.adapter, is_adapter=True)
        self._check_starting_weights(self.record or {})

    def _check_starting_weights(self, record: Mapping[str, Any]) -> None:
        """A checkpoint's adapter fits only the weights that it was trained on, and a KL term only the same start."""
        known = {name: digest for name, digest in record.get("digests", {}).items() if name in ("base", "adapter")}
        name = self.model_name_or_path
        if self.lora_rank or self.adapter or self.needs_starting_weights():
            require_same_weights(name, known.get("base"), "--model.model_name_or_path")
            known["base"] = weights_digest(name)
        if self.adapter and self.needs_starting_weights():
            require_same_weights(self.adapter, known.get("adapter"), "--model.adapter", is_adapter=True)
        self._digests |= known

    def _restore_date(self, record: Mapping[str, Any]) -> None:
        if "date" in record:
            self.chat.set_date(date.fromisoformat(record["date"]))

    def _load(self, device: torch.device, narrow: bool) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
        name = self.model_name_or_path
        trust = self.trust_remote_code
        stored = self.record["blueprint"] if self.record and not trust else None
        tokenizer = blueprint.tokenizer_of(stored) if stored else loading.load_tokenizer(name, trust)
        base_tokens = len(tokenizer)
        if self.adapter and not stored:
            tokenizer = adapters.adapter_tokenizer(self.adapter, tokenizer, trust)
        adapted = bool(self.lora_rank or self.adapter)
        if stored and not adapted and not self.needs_starting_weights():
            assert self.record  # the weights go in now: the tree's probe comes before Lightning loads them
            return blueprint.model_of(stored, self.record["state_dict"]), tokenizer
        dtype = torch.bfloat16 if adapted and narrow else torch.float32  # trained weights are always fp32
        model = loading.load_model(name, dtype, self.quantization, device, trust)
        require(
            adapted or not loading.is_quantized(model),
            f"{name} is saved quantized, so its weights are frozen. Train a LoRA adapter on it: --model.lora_rank 8.",
        )
        if stored and self.adapter and blueprint.ADAPTER in stored and not self.needs_starting_weights():
            model = blueprint.empty_adapter(stored, model)
        elif self.adapter:
            model = adapters.load_adapter(
                model, self.adapter, len(tokenizer) if stored or len(tokenizer) > base_tokens else 0
            )
        elif self.lora_rank:
            model = adapters.add_lora(model, self.lora_rank, self.lora_alpha, self.lora_targets)
        return model, tokenizer

    def needs_starting_weights(self) -> bool:
        """Whether the weights that the run began with matter even when a checkpoint is loaded."""
        return False

    @contextmanager
    def player(
        self,
        temperature: float = 0.0,
        max_new_tokens: int | None = None,
        keep: bool = True,
        truncation: Truncation = WHOLE,
    ) -> Iterator[ModelPlayer]:
        """The model as a player; temperature 0 is greedy. All ranks must enter.

        `keep` has no effect: the cache always keeps earlier turns while it has room.
        """
        cache_gib = self.cache_gib or self.device_budget.cache_gib
        self.policy.sampler_settings = SamplerSettings(
            self.sample_batch_size, cache_gib, self.compile_decoding, self.device_budget.resident
        )
        advice = f"Lower --model.cache_gib (now {cache_gib:.2g}) or --model.sample_batch_size."
        with memory_advice("while sampling", advice), sharding.gathered(self.policy), self._sampler() as sampler:
            limit = max_new_tokens or self.max_new_tokens
            yield ModelPlayer(sampler, self.chat, limit, self.episode_limit, temperature, truncation)

    def _sampler(self) -> AbstractContextManager[Sampler]:
        if (servers := self._open_servers()) is None:
            return self.policy.sampler(self.global_step)
        servers.expect(self.chat.tokenizer, self.temperature, self._has_loaded_state or self.global_step > 0)
        sampler = VllmSampler(self.policy.network, self.policy.sampler_settings, servers)
        sampler.version = self.global_step
        sampler.update_weights()
        return nullcontext(sampler)

    def play(
        self,
        environment: Environment,
        episodes: list[Episode],
        temperature: float,
        max_new_tokens: int | None = None,
        truncation: Truncation = WHOLE,
    ) -> list[Episode]:
        """Play and score episodes. Every rank passes the same ones, plays its share and gets them all back.

        Each has its `outcome`.
        """
        player = self.player(temperature, max_new_tokens)
        if truncation != WHOLE:  # a subclass's own `player` need not know of it
            player = self.player(temperature, max_new_tokens, truncation=truncation)
        return self._gather(
            partial(play_share, player, environment, episodes, self._share_of(episodes), self.data.limits)
        )

    def _share_of(self, items: Sized) -> slice:
        """Those that are this rank's to work on."""
        return share_of(len(items), self.global_rank, self.trainer.world_size)

    def _gather(self, own_share: Callable[[], Share]) -> list[Episode]:
        """The episodes of all ranks. If one rank fails, all do."""
        with failing_together():
            episodes, self.tokens_computed = own_share()
        return [episode for share in from_all_ranks(episodes) for episode in share]

    def validation_step(self, tasks: list[Task], batch_idx: int = 0) -> None:
        """Score a greedy episode of each dev task, and log `dev/reward`, `dev/accuracy` and the rest."""
        self._evaluation_step(tasks, "dev")

    def test_step(self, tasks: list[Task], batch_idx: int = 0) -> None:
        """The same on the test set, as `test/reward` and so on."""
        self._evaluation_step(tasks, "test")

    def _evaluation_step(self, tasks: list[Task], split: str) -> None:
        if self.trainer.sanity_checking:  # it would be a whole evaluation
            return
        try:
            self.evaluation = self.evaluate_on(tasks)
        except Interrupted:
            loops.drop_evaluation(self.trainer)
            return
        log_scores(self, split, self.evaluation.metrics)

    def evaluate_on(self, tasks: list[Task]) -> Evaluation:
        """The metrics and predictions of `tasks`, by `evaluation_plan`. Every rank passes the same tasks."""
        plan = self.evaluation_plan
        environment = self.data.environment

        def play(episodes: list[Episode], temperature: float = 0.0) -> list[Episode]:
            if plan.should_stop and plan.should_stop():
                raise Interrupted
            if temperature and plan.truncation != WHOLE:  # a subclass's own `play` need not know of it
                return self.play(environment, episodes, temperature, plan.max_new_tokens, plan.truncation)
            return self.play(environment, episodes, temperature, plan.max_new_tokens)

        chunk = self.sample_batch_size * self.trainer.world_size  # a position costs much the same for few rows or many
        result = evaluate(
            environment, play, tasks, plan.progress, chunk, self.data.limits, self.failures, self.is_fitting
        )
        if plan.samples:
            result.metrics |= sample_pass_at_k(partial(play, temperature=plan.temperature), tasks, plan.samples)
        return result

    def log(self, *args: Any, **kwargs: Any) -> None:
        """Lightning's own. It cannot tell the size of a batch of tasks, so each step counts alike."""
        super().log(*args, **{**kwargs, "batch_size": kwargs.get("batch_size") or 1})

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:  # type: ignore[override]
        return {name: parameter.detach() for name, parameter in blueprint.trainable_parameters(self).items()}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        blueprint.load_trained(self, state_dict)
        self._has_loaded_state = True
        return _IncompatibleKeys([], [])

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if hasattr(self, "chat"):
            self._restore_date(checkpoint.get(KEY, {}))
            self._check_starting_weights(checkpoint.get(KEY, {}))
        if self.is_fitting and has_other_rewards(checkpoint, self.data.reward_digest):
            states = checkpoint["callbacks"]  # Lightning restores these next
            checkpoint["callbacks"] = {key: states[key] for key in states if not key.startswith(KEEP_SCORES)}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        for section, key in ARGUMENTS.items():
            if key in checkpoint:
                checkpoint[key] = stored_arguments(checkpoint[key], section)
        environment = self.data.environment
        base = Path(self.model_name_or_path)
        checkpoint[KEY] = {
            "format": FORMAT,
            "version": __version__,
            "config": self.config or {"model": spec_of(self), "data": spec_of(self.data)},
            "base": str(base.absolute()) if base.is_dir() else self.model_name_or_path,
            "trust_remote_code": bool(self.trust_remote_code),
            "blueprint": self._blueprint,
            "digests": self._digests | self.data.digests,
            "shares_dev": self.data.shares_dev_tasks,
            "origin": self._origin,
            "tower_left_out": self._tower_left_out,
            "date": self.chat.date.isoformat(),
            "stop_ids": sorted(self.chat.stop_ids),
            "environment": type(environment).__name__,
            "example": plain_values({"messages": self._example}),
        }

    @cached_property
    def _example(self) -> list[Message]:
        """A prompt for the model's card. An environment that fails must not cost the checkpoint."""
        try:
            prompt = loop.first_prompt(self.data.environment, self.data.dev_tasks[0], self.data.limits)
        except UserError:
            return []
        if not self.chat.template.has_calls:
            prompt = as_plain_text(prompt, prompt[0].get("tools", ()))
        return [] if any(holds_key(message["content"]) for message in prompt) else self.chat.adapt(prompt)


class StopSampling(Callback):
    """After a failure Lightning calls no `teardown`."""

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        ours(pl_module).stop_sampling()


def ours(module: LightningModule) -> ModelModule:
    """The module that a callback is given, as one of ours."""
    return cast(ModelModule, module)


def _sampler_class(name: str) -> type[Sampler] | None:
    """None stands for the tree's, which gives way to the plain one where the model is not on the tree."""
    try:
        kind = {"tree": TreeSampler, "plain": PlainSampler}.get(name) or resolve_name(name)
        if not (isinstance(kind, type) and issubclass(kind, Sampler)):
            raise TypeError("it is not a subclass of rlvr_lightning.engine.samplers.Sampler")
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        problem = f"Cannot use the sampler {name}: {brief(error)}."
        raise UserError(f"{problem} Set --model.sampler to tree, plain, vllm, or a class's import path.") from error
    return None if kind is TreeSampler else kind
