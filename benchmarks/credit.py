"""Kinds of credit on pocket models, at equal sampled tokens and with an equal search for settings.

    python benchmarks/credit.py [--tasks game history countdown] [--methods CISPO PPO] [--seeds 0 1 2]

Each method first tries its candidate settings on a short run with a seed of its own, and keeps the best. Results are
kept in --work, so an interrupted benchmark carries on.
"""

import argparse
import hashlib
import json
import logging
import time
import warnings
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import yaml
from lightning.pytorch import Callback, Trainer
from remedies import MUON, PUZZLES, first_stages

from rlvr_lightning import modules, workflows
from rlvr_lightning.callbacks import Revisit
from rlvr_lightning.datamodules import CountdownDataModule, TicTacToeDataModule
from rlvr_lightning.files import write_json, write_text
from rlvr_lightning.rollout.evaluation import evaluate

EPISODES = 128  # in a step
TUNING_SEED = 9
TEACHER_SEED = 8
EVALUATIONS = 20
DEV_PUZZLES = 1000  # the even ones choose the settings, and the odd ones are reported
TOKENS = {"game": 1_000_000, "history": 400_000, "countdown": 600_000}  # sampled in one run
TUNING_TOKENS = {"game": 400_000, "countdown": 200_000}  # the game with history takes the game's settings
COMMON = {
    "game": {"max_new_tokens": 7, "beta": 0.02, "learning_rate": 3e-3, **MUON},  # the pocket recipe's
    "countdown": {"max_new_tokens": 12, **MUON},
}
CANDIDATES: dict[str, dict[str, list[dict[str, Any]]]] = {
    "game": {
        "CISPO": [
            {"scale_rewards": False},
            {"scale_rewards": False, "learning_rate": 6e-3},
            {"scale_rewards": False, "group_size": 4},
        ],
        "GiGPO": [{}, {"learning_rate": 6e-3}, {"group_size": 4}],
        "TreeCredit": [{}, {"learning_rate": 6e-3}, {"branches": 4}],
        "PPO": [
            {"group_size": 1},
            {"group_size": 1, "gae_lambda": 0.9},
            {"group_size": 1, "gae_lambda": 0.9, "whiten": False, "learning_rate": 6e-3},
        ],
    },
    "countdown": {
        "GRPO": [{"learning_rate": 1e-3}, *({"learning_rate": rate, "beta": 0.05} for rate in (1e-3, 3e-3))],
        "RAFT": [{"learning_rate": 1e-3}, {"learning_rate": 3e-3}, {"learning_rate": 3e-3, "group_size": 16}],
        "TreeCredit": [
            {"learning_rate": 1e-3, "beta": 0.02},
            {"learning_rate": 3e-3, "beta": 0.02},
            {"learning_rate": 3e-3, "beta": 0.02, "branches": 4},
        ],
        "Distill": [
            {"learning_rate": 1e-3, "group_size": 1},
            {"learning_rate": 3e-3, "group_size": 1},
            {"learning_rate": 3e-3, "group_size": 1, "temperature": 2.0},
        ],
    },
}


def stages_of(name: str) -> dict[str, Any]:
    """What makes a starting model."""
    stages = first_stages("tictactoe" if name in ("game", "history") else "countdown")
    stages = json.loads(json.dumps(stages))  # so that no part is shared
    sft = stages["sft"]
    if name == "history":
        stages["base"]["size"]["context"] = 256
        for part in stages["base"]["data"], stages["games"]["data"], sft["data"]["init_args"]["environment"]:
            part["init_args"]["history"] = True
    if name == "countdown":
        stages["games"]["data"]["init_args"]["dev_size"] = sft["data"]["init_args"]["dev_size"] = DEV_PUZZLES
    return stages


def model_of(name: str, seed: int, work: Path) -> Path:
    seed = seed if name in ("game", "history") else 0  # a student must have its teacher's tokenizer
    folder = work / f"{name}-{seed}"
    if not (folder / "model").exists():
        write_text(work / f"{name}.yaml", yaml.safe_dump({"stages": stages_of(name)}, sort_keys=False))
        workflows.pipeline(work / f"{name}.yaml", folder, {"seed_everything": seed})
    return folder / "model"


class Budget(Callback):
    """Ends the run after so many sampled tokens, lowers the rate as they are spent, and evaluates along the way."""

    def __init__(self, tokens: int, dev_tasks: list[Any], evaluations: int) -> None:
        self.tokens = tokens
        self.dev_tasks = dev_tasks
        self.evaluations = evaluations
        self.spent = 0
        self.episodes = 0
        self.curve: list[dict[str, float]] = []

    def rate(self, peak: float, step: int) -> float:
        return peak * min((step + 1) / 10, max(0.03, 1 - self.spent / self.tokens))

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        environment = module.data.environment
        metrics = evaluate(environment, partial(module.play, environment, temperature=0.0), self.dev_tasks).metrics
        self.curve.append({"tokens": self.spent, "episodes": self.episodes, **metrics})

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, *_: Any) -> None:
        episodes = [episode for group in outputs["groups"] for episode in group]
        copied = sum(tokens for _, tokens in getattr(module, "origins", {}).values())
        self.spent += sum(episode.num_tokens for episode in episodes) - copied
        self.episodes += len(episodes)
        if self.spent >= self.tokens * len(self.curve) / self.evaluations:
            self.on_train_start(trainer, module)
        trainer.should_stop = self.spent >= self.tokens


def trial(task: str, method: str, own: dict[str, Any], seed: int, tokens: int, work: Path) -> list[dict[str, float]]:
    """The greedy scores along one run."""
    settings = {"group_size": 8, "micro_batch_tokens": 8192, **COMMON[task.replace("history", "game")], **own}
    digest = hashlib.sha256(json.dumps([settings, tokens], sort_keys=True).encode()).hexdigest()[:8]
    path = work / f"{task}-{method}-{digest}-{seed}.json"
    if not path.exists():
        teacher = {"teacher_name_or_path": teacher_of(work)[0]} if method == "Distill" else {}
        module = getattr(modules, method)(model_of(task, seed, work), **settings, **teacher)
        common = {"tasks_per_step": EPISODES // module.group_size, "seed": seed}
        if task == "countdown":
            data = CountdownDataModule(dev_size=DEV_PUZZLES, **PUZZLES, **common)
            dev_tasks, callbacks = data.dev_tasks[seed != TUNING_SEED :: 2], []
        else:
            rules = stages_of(task)["games"]["data"]["init_args"]
            data = TicTacToeDataModule(epsilon_min=0.3, max_turns=5, dev_size=1, **rules, **common)
            dev_tasks, callbacks = data.dev_tasks, [Revisit()]
        budget = Budget(tokens, dev_tasks, 2 if seed == TUNING_SEED else EVALUATIONS // (4 if task == "history" else 1))
        module.rate = partial(budget.rate, module.learning_rate)
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
        start = time.monotonic()
        Trainer(accelerator="cpu", max_steps=10**9, callbacks=[*callbacks, budget], **quiet).fit(module, data)
        if seed == TEACHER_SEED:
            module.policy.model.save_pretrained(work / "teacher")
            module.chat.tokenizer.save_pretrained(work / "teacher")
        write_json(path, {"settings": settings, "seconds": time.monotonic() - start, "curve": budget.curve})
    return json.loads(path.read_text())["curve"]


def tuned(task: str, method: str, work: Path) -> dict[str, Any]:
    task = task.replace("history", "game")
    scores = []
    for own in CANDIDATES[task][method]:
        last = trial(task, method, own, TUNING_SEED, TUNING_TOKENS[task], work)[-1]
        scores.append(last["accuracy" if task == "countdown" else "exact/score"])
        print(f"  tried {task} {method} {own}: {scores[-1]:.4f}", flush=True)
    return CANDIDATES[task][method][scores.index(max(scores))]


def teacher_of(work: Path) -> tuple[Path, float]:
    """The same starting model after a run of RAFT with a seed of its own, and its accuracy."""
    curve = trial("countdown", "RAFT", tuned("countdown", "RAFT", work), TEACHER_SEED, TOKENS["countdown"], work)
    return work / "teacher", curve[-1]["accuracy"]


def describe(task: str, curves: list[list[dict[str, float]]], work: Path) -> str:
    """Before and after, for each seed, and the episodes that it took to reach the task's mark."""
    if task == "countdown":
        names, mark = ["accuracy", "accuracy/beyond_sum"], 0.9 * teacher_of(work)[1]
        reached = [[row for row in curve if row["accuracy"] >= mark] for curve in curves]
    else:
        names, mark = ["exact/random/win", "exact/score", "exact/losing_lines"], 0
        reached = [[row for row in curve if not row["exact/losing_lines"]] for curve in curves]
    cells = [f"{name} " + ", ".join(f"{c[0][name]:.3g}>{c[-1][name]:.3g}" for c in curves) for name in names]
    firsts = ", ".join(str(rows[0]["episodes"]) if rows else "never" for rows in reached)
    return "; ".join([*cells, f"episodes to {mark:.3g}: {firsts} of {fmean(c[-1]['episodes'] for c in curves):.0f}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=TOKENS, default=list(TOKENS))
    parser.add_argument("--methods", nargs="+", help="by default, all")
    parser.add_argument("--seeds", nargs="*", type=int, default=[0, 1, 2], help="with none, it only tunes")
    parser.add_argument("--max_lag", type=int, default=0, help="for the runs that follow the tuning")
    parser.add_argument("--work", type=Path, default=Path("runs/credit"))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    for task in options.tasks:
        for method in CANDIDATES[task.replace("history", "game")]:
            if method in (options.methods or [method]):
                own = tuned(task, method, options.work) | ({"max_lag": options.max_lag} if options.max_lag else {})
                if curves := [trial(task, method, own, seed, TOKENS[task], options.work) for seed in options.seeds]:
                    print(f"{task} {method} {own}: {describe(task, curves, options.work)}", flush=True)


if __name__ == "__main__":
    main()
