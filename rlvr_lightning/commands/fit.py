"""rlvr-lightning fit"""

import argparse
import shlex
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer

from rlvr_lightning.callbacks import Checkpoints, GreedyEval
from rlvr_lightning.runs.folder import BEST, LAST, MODEL
from rlvr_lightning.runs.scores import print_scores
from rlvr_lightning.workflows.running import running, write_config
from rlvr_lightning.workflows.settings import Settings

OUTPUT = "The run's folder. If it has a last.ckpt the run carries on from there, so a restarted job loses nothing."


class Announce(Callback):
    def __init__(self, settings: Settings, folder: Path) -> None:
        self.settings = settings
        self.folder = folder

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.is_global_zero:
            write_config(self.settings, self.folder)  # a resumed run's, now that its changes have been accepted
            devices = f"{trainer.world_size} x {pl_module.device.type}"
            if self.settings.checkpoint:
                print(f"Resuming after step {self.settings.checkpoint['global_step']}.")
            path = "token tree" if pl_module.policy.on_tree else "plain path"
            print(
                f"{type(pl_module).__name__} on {devices}, {trainer.precision}, {path}. Run folder: {self.folder}",
                flush=True,
            )


def _command(name: str, checkpoint: Path, settings: Settings) -> str:
    trust = ["--trust_checkpoint"] if settings.needs_trust else []
    return shlex.join(["rlvr-lightning", name, "--ckpt_path", str(checkpoint), *trust])


def main(argv: list[str]) -> int:
    early = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    early.add_argument("--output", type=Path)
    output = early.parse_known_args(argv)[0].output
    if output and (output / LAST).exists():
        argv = [*argv, "--ckpt_path", str(output / LAST)]
    settings = Settings("fit", argv, lambda parser: parser.add_argument("--output", type=str | None, help=OUTPUT))
    module = settings.module
    data = settings.data
    data.setup("fit")
    if settings.checkpoint and (state := settings.checkpoint.get(type(data).__qualname__)):
        data.load_state_dict(state)  # a changed file is found before the model loads
    with running(settings, output) as (trainer, folder):
        callbacks = vars(trainer)["callbacks"]
        resume = _command("fit", folder / LAST, settings)
        callbacks.insert(0, Announce(settings, folder))
        try:
            trainer.fit(module, datamodule=data, ckpt_path=settings.ckpt_path)
        except SystemExit as stop:  # Lightning's answer to a Ctrl-C that we did not catch
            if not isinstance(stop.__context__, KeyboardInterrupt):
                raise
            if trainer.is_global_zero and (folder / LAST).exists():
                print(f"\nStopped without saving. To resume from the last checkpoint:\n  {resume}")
            raise KeyboardInterrupt from None
    if not trainer.is_global_zero:
        return 0
    scores = next(callback for callback in callbacks if isinstance(callback, GreedyEval))
    saver = next(callback for callback in callbacks if isinstance(callback, Checkpoints))
    if saver.signal:
        print(f"\nSaved step {trainer.global_step}. To resume:\n  {resume}")
        return 128 + saver.signal
    first = min(scores.history)
    best = scores.best_step or 0
    last = max(scores.history)
    columns = {"before": first, f"best (step {best})": best} | ({} if last == best else {f"last (step {last})": last})
    print()
    print_scores({title: scores.history[step] for title, step in columns.items()})
    if best == 0 < last:
        print(f"\nTraining did not raise the dev {scores.objective}, so the best weights are the starting ones.")
    print(f"\nThe best weights are in {folder / MODEL}. Next:")
    print("  " + _command("test" if data.test_file else "validate", folder / BEST, settings))
    return 0
