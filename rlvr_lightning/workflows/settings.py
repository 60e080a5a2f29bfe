"""The settings that commands share, on LightningCLI. A checkpoint's come first, then configs, then flags."""

import argparse
import json
import os
import re
import sys
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import torch
import transformers
from jsonargparse import ArgumentError, ArgumentParser
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from rlvr_lightning.callbacks import Checkpoints, GreedyEval, HubPush, RunLog
from rlvr_lightning.cli import COMMANDS
from rlvr_lightning.configs import find_config
from rlvr_lightning.datamodules import EnvironmentDataModule
from rlvr_lightning.datamodules.reading import read_config
from rlvr_lightning.engine.loading import native_bf16
from rlvr_lightning.errors import UserError, log, require
from rlvr_lightning.modules.model import ModelModule
from rlvr_lightning.runs.checkpoints import KEY, without_secrets
from rlvr_lightning.runs.loggers import Name
from rlvr_lightning.runs.stored import foreign_names, open_checkpoint, own_settings, stored_config

CALLBACKS = {"eval": GreedyEval, "checkpoints": Checkpoints, "log": RunLog, "hub": HubPush}
SECTIONS = ("seed_everything", "trainer", "model", "data", "loggers", *CALLBACKS)
EPILOG = """\
The model's and the data's options depend on their classes. List them with, for example,
--model.help GRPO or --data.help CountdownDataModule, and see all values in force with --print_config.
Often used: --model.model_name_or_path, --model.learning_rate, --model.group_size, --model.max_new_tokens,
--model.temperature, --model.beta, --model.lora_rank, --data.tasks_per_step, --data.train_file, --data.dev_file,
--data.dev_size, --data.test_file, --trainer.max_steps, --trainer.val_check_interval."""


def plain_parser(command: str) -> ArgumentParser:
    """For a command that takes no config. Parse with `parse`."""
    return ArgumentParser(prog=f"rlvr-lightning {command}", description=COMMANDS[command], exit_on_error=False)


def parse(parser: ArgumentParser, argv: list[str]) -> Any:
    try:
        return parser.parse_args(argv)
    except ArgumentError as error:
        _refuse(parser, error)


def _refuse(parser: ArgumentParser, error: Exception) -> NoReturn:
    lines = [line.strip(" -") for line in str(error).splitlines() if line.strip()]
    lines = [line[:300] for line in lines if not re.search(r"NoneType|^(Subtypes|Errors|Given value)", line)]
    raise UserError(f"{without_secrets(' '.join(lines[:6]))}\nSee: {parser.prog} --help") from error


class Settings(LightningCLI):
    """Parses a command line, and builds each part only when the command asks for it."""

    def __init__(
        self, command: str, argv: list[str], add_arguments: Callable[[ArgumentParser], Any] = lambda parser: None
    ) -> None:
        self.command = command
        self._add_own = add_arguments
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))  # so that a config can name a class in a file beside the user
        if not os.environ.get("RLVR_DEBUG"):
            transformers.logging.disable_progress_bar()
        early = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        early.add_argument("--config", "-c", action="append", default=[])
        early.add_argument("--ckpt_path")
        early.add_argument("--trust_checkpoint", action="store_true")
        known, flags = early.parse_known_args(argv)
        configs = [_load(name) for name in known.config]
        self.name = Path(known.config[0]).stem if known.config and not _inline(known.config[0]) else command
        self.ckpt_path: Path | None = None
        self.checkpoint: dict[str, Any] | None = None
        if known.ckpt_path:
            self.ckpt_path, self.checkpoint = open_checkpoint(known.ckpt_path)
            own = own_settings(configs, flags)
            stored = stored_config(self.checkpoint, known.ckpt_path, command, known.trust_checkpoint, own)
            configs.insert(0, {key: stored[key] for key in SECTIONS if key in stored})
        self._argv = [*(f"--config={json.dumps(config)}" for config in configs), *flags]
        super().__init__(
            ModelModule,
            EnvironmentDataModule,
            subclass_mode_model=True,
            subclass_mode_data=True,
            run=False,
            seed_everything_default=0,
            save_config_callback=None,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            trainer_defaults={"default_root_dir": "runs", "max_steps": 100, "num_sanity_val_steps": 0},
            parser_kwargs={
                "prog": f"rlvr-lightning {command}",
                "description": COMMANDS[command],
                "epilog": EPILOG,
                "exit_on_error": False,
            },
        )

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--ckpt_path", type=str | None, help="A checkpoint: a path, or hf://OWNER/REPO/last.ckpt.")
        parser.add_argument("--trust_checkpoint", action="store_true", help="Run the code that the checkpoint names.")
        parser.add_argument("--loggers", type=Name, nargs="+", help="Where curves go. By default, tensorboard.")
        self._add_own(parser)
        parser.add_subclass_arguments(ModelModule, "model", required=False, fail_untyped=False)
        parser.add_subclass_arguments(EnvironmentDataModule, "data", required=False, fail_untyped=False)
        for key, callback in CALLBACKS.items():
            parser.add_class_arguments(callback, key)
        parser.add_lightning_class_args(self.trainer_class, "trainer")
        parser.set_defaults({f"trainer.{key}": value for key, value in self.trainer_defaults.items()})

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parse(parser, self._argv)

    def instantiate_classes(self) -> None:
        pass

    def build(self, key: str) -> Any:
        """Instantiate one section of the settings."""
        require(self.config.get(key) is not None, f"There are no {key} settings. Give --config or --ckpt_path.")
        parser = LightningArgumentParser(exit_on_error=False)
        if key in ("model", "data"):
            base = ModelModule if key == "model" else EnvironmentDataModule
            parser.add_subclass_arguments(base, key, fail_untyped=False)
        elif key == "trainer":
            parser.add_lightning_class_args(self.trainer_class, key)
        else:
            return CALLBACKS[key](**self.config[key].as_dict())
        return parser.instantiate_classes(type(self.config)(**{key: self.config[key]}).clone())[key]

    @cached_property
    def data(self) -> EnvironmentDataModule:
        return self.build("data")

    @cached_property
    def module(self) -> ModelModule:
        """The module, before its model is loaded."""
        module = self.build("model")
        module.config = self.resolved
        if self.checkpoint:
            module.record = self.checkpoint[KEY] | {"state_dict": self.checkpoint["state_dict"]}
        return module

    def loaded_module(self) -> ModelModule:
        """The module with its weights, on the best device, for a command that has no trainer."""
        device = "cuda" if torch.cuda.is_available() else "cpu"
        with torch.autocast(device, torch.bfloat16, enabled=self.precision == "bf16-mixed"):  # for the probe
            self.module.to(device).configure_model()
        if self.checkpoint:
            self.module.load_state_dict(self.checkpoint["state_dict"])
        return self.module

    @cached_property
    def resolved(self) -> dict[str, Any]:
        """The settings as plain data, with absolute paths so that they hold in any folder."""
        config = json.loads(self.parser.dump(self.config, format="json", skip_unset=False))
        for part in config.get("model"), config.get("data"):
            arguments = (part or {}).get("init_args", {})
            for key, value in arguments.items():
                if key.endswith(("_file", "_path", "adapter")) and isinstance(value, str) and Path(value).exists():
                    arguments[key] = str(Path(value).absolute())
        config = {key: config[key] for key in SECTIONS if key in config}
        if (cleared := without_secrets(config)) != config:
            log.warning("A key or password in the settings is not saved. Give it again when you use a checkpoint.")
        return cleared

    @property
    def needs_trust(self) -> bool:
        """Whether a checkpoint with these settings will need --trust_checkpoint."""
        return bool(foreign_names(self.resolved))

    @property
    def precision(self) -> str:
        accelerator = self.config.trainer.accelerator
        device = "cuda" if accelerator != "cpu" and torch.cuda.is_available() else "cpu"
        return self.config.trainer.precision or ("bf16-mixed" if native_bf16(device) else "32-true")


def _inline(name: str) -> bool:
    return name.lstrip().startswith("{")


def _load(name: str) -> dict[str, Any]:
    try:
        config = json.loads(name) if _inline(name) else read_config(find_config(name))
    except json.JSONDecodeError as error:
        raise UserError(f"An inline --config must be JSON: {error}.") from error
    require("stages" not in config, f"{name} is a pipeline. Run: rlvr-lightning pipeline --config {name} --output DIR")
    return config
