"""rlvr-lightning pipeline"""

import argparse
import gc
import hashlib
import json
import shlex
import shutil
import signal
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import yaml
from filelock import FileLock, Timeout

from rlvr_lightning import cli
from rlvr_lightning.callbacks.saving import link
from rlvr_lightning.commands.collect import PACE
from rlvr_lightning.errors import UserError, log, require
from rlvr_lightning.files import replacing, write_json, write_text
from rlvr_lightning.runs.folder import BEST, MODEL, evaluation_folder
from rlvr_lightning.runs.scores import print_scores
from rlvr_lightning.workflows.stages import Stage, flag_words, read_stages, referred, resolve

STAGES = "stages"
DONE = "done.json"
METRICS = "metrics.json"
OUTPUTS = {"init-model": MODEL, "collect": "conversations.jsonl", "fit": "run", "export": "export"}
# Settings that change how a stage runs and not what it makes. A stage goes on from where it was when they change.
NEUTRAL = (
    *(f"endpoint.{name}" for name in PACE),
    *(f"model.{name}" for name in ("micro_batch_tokens", "sample_batch_size", "activation_checkpointing")),
    *(f"model.{name}" for name in ("cache_gib", "compile_decoding")),
    *(f"trainer.{name}" for name in ("accelerator", "devices", "strategy", "num_nodes", "enable_progress_bar")),
    "checkpoints.",
    "log.",
    "loggers",
    "hub.",
)
REFILTERS = ("count", "filters")  # a collection keeps its folder, so that its journal spares it playing again
EPILOG = """\
Any other option is a setting. --trainer.max_steps 5 goes to every stage that has that setting, and
--sft.trainer.max_steps 5 to the stage named sft."""


@dataclass
class Done:
    """A finished stage."""

    settings: str  # a digest of them, and of the files that they name
    output: str  # within the stage's folder
    contents: str  # a digest of the output


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "rlvr-lightning pipeline", description=cli.COMMANDS["pipeline"], epilog=EPILOG, allow_abbrev=False
    )
    parser.add_argument("--config", "-c", required=True, help="A file of stages: a path, or a shipped config's name.")
    parser.add_argument("--output", required=True, help="A new folder, or that of an earlier attempt.")
    given, flags = parser.parse_known_args(argv)
    root = Path(given.output).absolute()
    require(
        not root.exists() or (root / STAGES).is_dir() or (root.is_dir() and not any(root.iterdir())),
        f"{given.output} holds something that no pipeline wrote. Choose another --output.",
    )
    stages = read_stages(given.config, flags)
    (root / STAGES).mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(root / STAGES / ".lock", timeout=0).acquire()
    except Timeout:
        raise UserError(f"Another pipeline is writing {given.output}. Wait for it, or choose another.") from None
    with lock:
        pipeline = Pipeline(root, stages)
        for number, stage in enumerate(stages.values(), 1):
            print(f"\n[{number}/{len(stages)}] {stage.name}", flush=True)
            if code := pipeline.run(stage):
                log.info(f"Stage {stage.name} did not finish. Finished work is kept: run the pipeline again to go on.")
                return code
        pipeline.conclude()
    return 0


class Pipeline:
    """Each stage works in a folder named after its settings and inputs, so that no change destroys finished work."""

    def __init__(self, root: Path, stages: dict[str, Stage]) -> None:
        self.root = root
        self.stages = stages
        self.outputs: dict[str, Path] = {}
        self.contents: dict[str, str] = {}

    def run(self, stage: Stage) -> int:
        settings = {key: self._meaning(key, v) for key, v in stage.chosen.items() if not key.startswith(NEUTRAL)}
        settings["command"] = stage.command
        lasting = {key: value for key, value in settings.items() if key not in REFILTERS}
        folder = self.root / STAGES / f"{stage.name}-{_digest(lasting)[:10]}"
        done = _read_done(folder)
        if done and done.settings == _digest(settings):
            print(f"Already finished, in {folder}")
        else:
            (folder / DONE).unlink(missing_ok=True)
            if code := _execute(stage, self._arguments(stage, folder)):
                return code
            output = _output(stage, folder)
            done = Done(_digest(settings), output.relative_to(folder).as_posix(), _contents(output))
            write_json(folder / DONE, asdict(done))
        self.outputs[stage.name] = folder / done.output
        self.contents[stage.name] = done.contents
        return 0

    def _meaning(self, key: str, value: Any) -> Any:
        """An input counts by what it holds, and not by where it is."""
        if name := referred(value):
            return self.contents[name]
        is_path = key.endswith(("_file", "_path", "adapter")) and isinstance(value, str) and Path(value).exists()
        return _contents(Path(value)) if is_path else value

    def _path(self, name: str, key: str) -> str:
        return str(self.outputs[name].with_name(BEST) if key == "ckpt_path" else self.outputs[name])

    def _arguments(self, stage: Stage, folder: Path) -> list[str]:
        """Write the stage's config, and print and save the command line that runs it alone."""
        config = resolve(stage.config, self._path)
        if stage.command in OUTPUTS:
            config["output"] = str(folder / OUTPUTS[stage.command])
        else:
            config["trainer"]["default_root_dir"] = str(folder)
        if stage.needs_trust:
            config["trust_checkpoint"] = True
        if stage.command == "export":
            arguments = flag_words(config)
        else:
            flags = {key: config.pop(key, None) for key in ("output", "ckpt_path", "trust_checkpoint")}
            file = folder / f"{stage.name}.yaml"
            write_text(file, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
            arguments = ["--config", str(file), *flag_words(flags)]
        line = shlex.join(["rlvr-lightning", stage.command, *arguments])
        write_text(folder / "command.sh", line + "\n")
        print(line, flush=True)
        return [stage.command, *arguments]

    def conclude(self) -> None:
        """The last fit gives the model. Its scores are those of the last stage that scored it."""
        scores: dict[str, dict[str, float]] = {}
        final = None
        metrics = None
        for name, stage in self.stages.items():
            output = self.outputs[name]
            if stage.command in ("fit", "validate", "test"):
                start = evaluation_folder(output.parent, 0) / METRICS
                if not scores and start.is_file() and "before" not in self.stages:
                    scores["before"] = json.loads(start.read_text())
                scores[name] = json.loads(output.with_name(METRICS).read_text())
                if stage.command == "fit":
                    final = name
                    metrics = scores[name]
                elif final is None or (final in stage.inputs.values() and stage.config["player"] == "model"):
                    metrics = scores[name]
        write_json(self.root / "stages.json", {name: self._summary(name, scores) for name in self.stages})
        if final:
            with replacing(self.root / MODEL) as draft:
                shutil.copytree(self.outputs[final], draft, copy_function=lambda a, b: link(Path(a), Path(b)))
        if metrics:
            write_json(self.root / METRICS, metrics)
            print()
            print_scores(scores)
        if final:
            print(f"\nThe model is in {self.root / MODEL}, and its scores are in {self.root / METRICS}")

    def _summary(self, name: str, scores: dict[str, Any]) -> dict[str, Any]:
        return {"output": self.outputs[name].relative_to(self.root).as_posix(), "metrics": scores.get(name)}


def _execute(stage: Stage, arguments: list[str]) -> int:
    trainer = stage.config.get("trainer", {})
    alone = str(trainer.get("devices", 1)) in ("auto", "1") and trainer.get("strategy", "auto") == "auto"
    if alone and not torch.cuda.is_available():
        code = cli.main(arguments)
        gc.collect()  # a trainer and its model refer to each other
        return code
    # Lightning starts further ranks by running the process's own command line again.
    with subprocess.Popen([sys.executable, "-m", "rlvr_lightning", *arguments]) as child:
        before = {
            signal.SIGINT: signal.signal(signal.SIGINT, signal.SIG_IGN),  # a terminal tells the child itself
            signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: child.terminate()),
        }
        try:
            code = child.wait()
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
    return code if code >= 0 else 128 - code


def _output(stage: Stage, folder: Path) -> Path:
    if stage.command not in OUTPUTS:  # evaluations are numbered
        return max(folder.glob(f"*/{METRICS}"), key=lambda path: (len(str(path)), path))
    return folder / OUTPUTS[stage.command] / (MODEL if stage.command == "fit" else "")


def _read_done(folder: Path) -> Done | None:
    try:
        done = Done(**json.loads((folder / DONE).read_text()))
        return done if (folder / done.output).exists() else None
    except (OSError, TypeError, ValueError):
        return None


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _contents(path: Path) -> str:
    if path.is_dir():
        return _digest({file.name: _contents(file) for file in path.iterdir() if file.is_file()})
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
