"""What each remedy for a policy that stops exploring is worth: one change at a time, on tiny models, at equal time.

    python benchmarks/remedies.py --tasks tictactoe countdown [--remedies none kl] [--seconds 90] [--json]

Each seed makes its own starting model by SFT. Results are kept in --work, so an interrupted search carries on.
"""

import argparse
import json
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import Any

import yaml
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Timer

from rlvr_lightning import modules
from rlvr_lightning.callbacks import Revisit
from rlvr_lightning.configs import find_config
from rlvr_lightning.datamodules import CountdownDataModule, TicTacToeDataModule
from rlvr_lightning.files import write_json, write_text
from rlvr_lightning.rollout.evaluation import evaluate

EPISODES = 128  # in a step
MUON = {"optimizer": "torch.optim.Muon", "optimizer_args": {"momentum": 0.9}}
REMEDIES: dict[str, dict[str, Any]] = {
    "none": {},
    "kl": {"beta": 0.02},
    "entropy": {"entropy_bonus": 0.02},
    "temperature": {"temperature": 1.4},
    "groups": {"group_size": 32},
    "refill": {"kind": "DAPO", "length_penalty": 0, "mask_cut_off": False},
    "maxrl": {"kind": "MaxRL"},
    "raft": {"kind": "RAFT"},
    "revisit": {"revisit": True},
    "muon": MUON,
    "kl+revisit": {"beta": 0.02, "revisit": True},
    "kl+muon": {"beta": 0.02, **MUON},
    "kl+revisit+muon": {"beta": 0.02, "revisit": True, **MUON},
}
SHOWN = {"tictactoe": ["exact/losing_lines", "exact/random/win"], "countdown": ["accuracy", "accuracy/beyond_sum"]}
SETTINGS = {
    "tictactoe": {"max_new_tokens": 7, "learning_rate": 2e-3},
    "countdown": {"max_new_tokens": 12, "learning_rate": 1e-3},
}
PUZZLES = {"system_prompt": "", "teacher_thinks": False, "tier_shares": [1, 0, 0]}


def first_stages(task: str) -> dict[str, Any]:
    """Those of the pocket recipe. For Countdown the random player teaches, so SFT gives the format and no solution."""
    stages = yaml.safe_load(find_config("tictactoe_pocket.yaml").read_text())["stages"]
    del stages["cispo"]
    if task == "countdown":
        stages["base"]["data"] = data = {"class_path": "CountdownDataModule", "init_args": PUZZLES}
        stages["games"] = {"command": "collect", "data": data, "player": "random", "count": 10_000}
        sft = stages["sft"]
        sft["data"]["init_args"]["environment"] = {"class_path": "rlvr_lightning.environments.Countdown"}
        sft["data"]["init_args"]["environment"]["init_args"] = PUZZLES
        sft["model"]["init_args"] |= {"max_new_tokens": 12, "decay_steps": 580, **MUON}
        sft["trainer"] |= {"max_steps": 600, "val_check_interval": 600}
    return stages


def starting_model(task: str, seed: int, work: Path) -> Path:
    folder, config = work / f"{task}-{seed}", work / f"{task}.yaml"
    if not (folder / "model").exists():
        write_text(config, yaml.safe_dump({"stages": first_stages(task)}, sort_keys=False))
        command = [
            "-m",
            "rlvr_lightning",
            "pipeline",
            "--config",
            config,
            "--output",
            folder,
            "--seed_everything",
            seed,
        ]
        subprocess.run([sys.executable, *map(str, command)], stdout=subprocess.DEVNULL, check=True)
    return folder / "model"


def trial(task: str, remedy: str, seed: int, options: argparse.Namespace) -> dict[str, float]:
    settings = {"group_size": 8, "micro_batch_tokens": 8192, **SETTINGS[task], **REMEDIES[remedy]}
    timer, revisit = Timer(timedelta(seconds=options.seconds), verbose=False), settings.pop("revisit", False)
    module = getattr(modules, settings.pop("kind", "PolicyGradient"))(
        starting_model(task, seed, options.work), **settings
    )
    # The rate falls with the clock, so that a remedy with slow steps also ends on a low one.
    module.rate = lambda step: (
        module.learning_rate * min((step + 1) / 10, timer.time_remaining() / options.seconds + 0.03)
    )
    common = {"tasks_per_step": EPISODES // module.group_size, "seed": seed}
    if task == "countdown":
        data = CountdownDataModule(dev_size=500, **PUZZLES, **common)
    else:
        rules = first_stages(task)["games"]["data"]["init_args"]
        data = TicTacToeDataModule(epsilon_min=0.3, max_turns=5, dev_size=1, **rules, **common)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = Trainer(accelerator="cpu", max_steps=10**9, callbacks=[timer, *[Revisit()] * revisit], **quiet)
    trainer.fit(module, data)
    metrics = evaluate(data.environment, lambda all: module.play(data.environment, all, 0.0), data.dev_tasks).metrics
    return metrics | {"steps": trainer.global_step}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=SHOWN, default=list(SHOWN))
    parser.add_argument("--remedies", nargs="+", choices=REMEDIES, default=list(REMEDIES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--seconds", type=int, default=90, help="of RL, for each trial")
    parser.add_argument("--work", type=Path, default=Path("runs/remedies"))
    parser.add_argument("--json", action="store_true", help="one object to a line")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    for task in options.tasks:
        for remedy in options.remedies:
            if (task, remedy) == ("tictactoe", "maxrl"):  # it refuses the game's negative rewards
                continue
            paths = [options.work / f"{task}-{remedy}-{options.seconds}s-{seed}.json" for seed in options.seeds]
            for seed, path in zip(options.seeds, paths, strict=True):
                if not path.exists():
                    write_json(path, trial(task, remedy, seed, options))
            columns = {name: [json.loads(p.read_text())[name] for p in paths] for name in [*SHOWN[task], "steps"]}
            cells = (f"{name} {fmean(x):.3g} ({min(x):.3g}-{max(x):.3g})" for name, x in columns.items())
            line = f"{task:<11}{remedy:<17}" + "  ".join(cells)
            print(json.dumps({"task": task, "remedy": remedy, **columns}) if options.json else line, flush=True)


if __name__ == "__main__":
    main()
