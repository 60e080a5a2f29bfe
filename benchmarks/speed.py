"""Seconds per whole step and peak memory, beside TRL's GRPOTrainer or our own plain path.

    python benchmarks/speed.py --puzzles train.jsonl [--cases base trained] [--json]

Each side runs alone in its own process. Models and results are kept in --work, so an interrupted benchmark carries on;
delete a result there, or pass --fresh, to measure it again.
"""

import argparse
import json
import os
import platform
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

HERE = Path(__file__).parent


class Case(NamedTuple):
    task: str
    trained: bool
    max_new_tokens: int
    rival: str
    beta: float = 0.0
    lora_rank: int = 0


CASES = {
    "base": Case("countdown", False, 48, "trl"),
    "trained": Case("countdown", True, 24, "trl"),
    "tictactoe": Case("tictactoe", False, 64, "plain", lora_rank=8),
}


def run(work: Path, *command: Any) -> None:
    with (work / "log.txt").open("a") as log:
        if subprocess.run([sys.executable, *map(str, command)], stdout=log, stderr=log).returncode:
            sys.exit(f"A step of the benchmark failed. See {log.name}")


def trained_model(options: argparse.Namespace) -> Path:
    """Train the Countdown model from its frozen config, unless that is done."""
    folder = options.work / "countdown-1"
    if not (folder / "model").exists():
        print("Training the Countdown model...", file=sys.stderr)
        flags = ["--config", HERE / "frozen" / "countdown.yaml", "--model.model_name_or_path", options.model]
        flags += ["--trainer.default_root_dir", options.work, "--data.train_file", options.puzzles or "null"]
        if (folder / "last.ckpt").exists():
            flags = ["--ckpt_path", folder / "last.ckpt"]
        else:
            shutil.rmtree(folder, ignore_errors=True)
        run(options.work, "-m", "rlvr_lightning", "fit", *flags)
    return folder / "model"


def measure(name: str, side: str, options: argparse.Namespace) -> dict[str, Any]:
    case, path = CASES[name], options.work / f"{name}-{side}.json"
    model = trained_model(options) if case.trained else options.model
    spec = {**case._asdict(), "side": side, "model": str(model)}
    spec |= {key: getattr(options, key) for key in ("puzzles", "steps", "precision")}
    if side == "trl":
        spec |= {key: getattr(options, key) for key in ("trl_micro_batch", "trl_checkpointing")}
    if options.fresh or not path.exists() or json.loads(path.read_text())["spec"] != spec:
        print(f"Measuring {name}: {side}...", file=sys.stderr)
        run(options.work, HERE / "speed_sides.py", json.dumps(spec), path)
    result = json.loads(path.read_text())
    return result | {"median": median(result["seconds"])}


def machine() -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if line.startswith("model name")] if info.exists() else []
    cpu = names[0].partition(": ")[2] if names else platform.processor()
    return {"cpu": cpu, "cores": os.cpu_count(), **{name: version(name) for name in ("torch", "transformers", "trl")}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--puzzles", help="the arena's train.jsonl; without it, puzzles are generated")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3, help="measured steps, after one of warm-up")
    parser.add_argument("--precision", choices=["32-true", "bf16-mixed"], default="32-true", help="of both sides")
    parser.add_argument("--trl_micro_batch", type=int, choices=[1, 2, 4, 8, 16, 32, 64], default=8)
    parser.add_argument("--trl_checkpointing", action="store_true", help="TRL's default: slower, in less memory")
    parser.add_argument("--work", type=Path, default=Path("runs/speed"))
    parser.add_argument("--fresh", action="store_true", help="measure again, with the models already made")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)

    results = {}
    for name in options.cases:
        tree, rival = (measure(name, side, options) for side in ("tree", CASES[name].rival))
        ratios = {"speed": rival["median"] / tree["median"], "memory": tree["peak_gib"] / rival["peak_gib"]}
        results[name] = {"tree": tree, CASES[name].rival: rival, **ratios}
    if options.json:
        print(json.dumps({"machine": machine(), "cases": results}, indent=2))
        return
    print(", ".join(f"{key} {value}" for key, value in machine().items()), f"- {options.precision}")
    print(f"{'case':<11}{'side':<7}{'s/step':>8}{'range':>16}{'peak GiB':>10}{'reply tokens':>14}")
    for name, result in results.items():
        for side in "tree", CASES[name].rival:
            row = result[side]
            spread = f"{min(row['seconds']):.1f}-{max(row['seconds']):.1f}"
            print(
                f"{name:<11}{side:<7}{row['median']:>8.1f}{spread:>16}{row['peak_gib']:>10.2f}{row['reply_tokens']:>14.1f}"
            )
        print(f"{'':<11}the tree is {result['speed']:.1f}x as fast, in {result['memory']:.0%} of the memory")


if __name__ == "__main__":
    main()
