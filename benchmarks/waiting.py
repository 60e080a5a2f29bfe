"""What slow worlds cost a step, and how much of that sampling ahead wins back.

python benchmarks/waiting.py [--parts worlds lag] [--model NAME]
"""

import argparse
import logging
import random
import time
import warnings
from statistics import median
from typing import Any

import machine
from lightning.pytorch import Callback, Trainer
from timing import LEARNING_RATE

from rlvr_lightning.datamodules import EnvironmentDataModule
from rlvr_lightning.environments import Environment, Feedback, Message, Task, World
from rlvr_lightning.modules import GRPO


class Sleeper(World):
    def __init__(self, task: Task, seconds: float) -> None:
        self.task = task
        self.seconds = seconds

    def start(self) -> list[Message]:
        return [{"role": "user", "content": f"Tell me about the year {self.task['year']}."}]

    def act(self, reply: Message) -> Feedback:
        time.sleep(self.seconds)
        return Feedback([{"role": "user", "content": "Go on."}], reward=random.random())  # so all episodes are trained


class Slow(Environment):
    """Each reply keeps its world busy for so many seconds."""

    def __init__(self, turns: int, seconds: float) -> None:
        self.max_turns = turns
        self.seconds = seconds

    def make_task(self, rng: random.Random) -> Task:
        return {"year": rng.randrange(1000, 9999)}

    def open(self, task: Task) -> World:
        return Sleeper(task, self.seconds)


def steps_of(model: str, environment: Slow, count: int, tokens: int, max_lag: int = 0) -> list[dict[str, float]]:
    """The metrics of so many steps of 8 tasks by 8 episodes, after one of warm-up."""
    rows = []

    class Keep(Callback):
        def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, *_: Any) -> None:
            rows.append(outputs["metrics"])

    module = GRPO(model, max_new_tokens=tokens, learning_rate=LEARNING_RATE, max_lag=max_lag)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = Trainer(max_steps=count + 1, precision=machine.precision(), devices=1, callbacks=[Keep()], **quiet)
    trainer.fit(module, EnvironmentDataModule(environment, dev_size=1, seed=0))
    return rows[1:]


def worlds(model: str, count: int) -> None:
    without, slow = (steps_of(model, Slow(3, seconds), count, tokens=4) for seconds in (0, 0.3))
    added = [b["train/time/sample"] - a["train/time/sample"] for a, b in zip(without, slow, strict=True)]
    base = median(row["train/time/sample"] for row in without)
    print(f"64 episodes of 3 turns sample in {base:.2f} s. At 0.3 s a turn, that adds", [round(x, 2) for x in added])


def lag(model: str, count: int) -> None:
    update = median(row["train/time/update"] + row["train/time/optimizer"] for row in steps_of(model, Slow(1, 0), 2, 8))
    # The last step of a run with lag samples nothing ahead, which would flatter it.
    runs = [steps_of(model, Slow(1, update), count + max_lag, 8, max_lag)[:count] for max_lag in (0, 1)]
    seconds = [sum(row["train/time/step"] for row in rows) / count for rows in runs]
    print(f"The update takes {update:.2f} s, and so does each world. A step takes {seconds[0]:.2f} s with no lag,")
    print(f"and {seconds[1]:.2f} s with a lag of 1: {seconds[0] / seconds[1]:.2f}x the steps an hour.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=["worlds", "lag"], default=["worlds", "lag"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    print(machine.describe())
    for part in options.parts:
        {"worlds": worlds, "lag": lag}[part](options.model, options.steps)


if __name__ == "__main__":
    main()
