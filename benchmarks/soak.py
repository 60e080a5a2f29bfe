"""Train a pocket-sized model for many steps, and check that memory, step time and the run folder do not creep.

python benchmarks/soak.py [--steps 2000]
"""

import argparse
import gc
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, median

os.environ.setdefault("OMP_NUM_THREADS", "1")
sys.path.append(str(Path(__file__).parents[1] / "tests/helpers"))  # the small model and its task

import psutil
import torch
from lightning.pytorch import Callback
from processes import command
from small_runs import recipe
from tiny import save_model

POCKET = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4, "initializer_range": 0.02}
WINDOWS, LIMIT = 10, 1.05


class Watch(Callback):
    """Sums up each tenth of the run. A step's time runs from the end of the step before, so callbacks count too."""

    def __init__(self, folder: str) -> None:
        self.folder, self.steps, self.since = Path(folder), [], time.process_time()
        self.matrix = torch.eye(96)

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx) -> None:
        start = time.process_time()
        for _ in range(100):  # fixed work: on a shared machine, CPU time itself drifts with the neighbours' load
            (self.matrix @ self.matrix).softmax(-1)
        self.steps.append((start - self.since, time.process_time() - start, outputs["metrics"]["train/tokens/trained"]))
        if trainer.global_step % (trainer.max_steps // WINDOWS) == 0:
            gc.collect()
            files = {path.stat().st_ino: path.stat().st_size for path in self.folder.rglob("*") if path.is_file()}
            row = {
                "step": trainer.global_step,
                "tokens": fmean(tokens for _, _, tokens in self.steps),
                "cpu_ms": 1e3 * median(step for step, _, _ in self.steps),
                "cpu_over_control": median(step / control for step, control, _ in self.steps),
                "rss_mb": psutil.Process().memory_info().rss / 1e6,
                "objects": len(gc.get_objects()),
                "checkpoint_kb": (self.folder / "last.ckpt").stat().st_size / 1e3,
                "folder_mb": sum(files.values()) / 1e6,
            }
            ROWS.append(row)
            print(json.dumps({name: round(value, 2) for name, value in row.items()}), flush=True)
            self.steps = []
        self.since = time.process_time()


ROWS: list[dict] = []

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as root:
        model, folder = save_model(Path(root, "model"), **POCKET), f"{root}/run"
        # At this rate the policy stays as it is, so the work in a step does too.
        flags = recipe(model, environment={"class_path": "tiny.Letters"}, beta=0.04, learning_rate=1e-8)
        flags += ["--trainer.max_steps", steps, "--trainer.val_check_interval", 50, "--output", folder]
        flags += ["--trainer.enable_progress_bar", "false", "--trainer.callbacks"]
        flags += [json.dumps([{"class_path": "__main__.Watch", "init_args": {"folder": folder}}])]
        if code := command("fit", *flags):
            sys.exit(code)
    growth = {name: ROWS[-1][name] / ROWS[1][name] for name in ROWS[0] if name not in ("step", "folder_mb")}
    print("The last tenth over the second:", json.dumps({name: round(ratio, 3) for name, ratio in growth.items()}))
    sys.exit(any(ratio > LIMIT for name, ratio in growth.items() if name != "cpu_ms"))
