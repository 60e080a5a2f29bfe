"""What the worker processes cost: to start, and for 64 tool calls that take 0.3 s each. No model is needed.

python benchmarks/workers.py
"""

import argparse
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median

import machine

from rlvr_lightning.datamodules import PromptDataModule
from rlvr_lightning.environments import Environment, Episode, Turn, call_text
from rlvr_lightning.rollout import loop
from rlvr_lightning.rollout.players import Player

SOURCE = '''
import asyncio, time

def reward(completions, **_):
    return [1.0] * len(completions)

def plain() -> str:
    """Wait."""
    time.sleep(0.3)
    return "done"

async def waiting() -> str:
    """Wait."""
    await asyncio.sleep(0.3)
    return "done"
'''


class Calls(Player):
    def __init__(self, tool: str, turns: int) -> None:
        self.replies = [call_text(tool)] * turns + ["Done."]

    def reply(self, environment: Environment, episodes: Sequence[Episode]) -> list[Turn]:
        return [Turn(episode.messages, self.replies[len(episode.turns)]) for episode in episodes]


def start(file: Path, workers: int) -> float:
    began = time.perf_counter()
    data = PromptDataModule([f"{file}:reward"], workers=workers)
    seconds = time.perf_counter() - began
    data.teardown("fit")
    return seconds


def calls(file: Path, tool: str, turns: int, workers: int) -> float:
    data = PromptDataModule([f"{file}:reward"], tools=[f"{file}:{tool}"], workers=workers)
    task = data.environment.parse_task({"prompt": "Go."})
    began = time.perf_counter()
    episodes = loop.play(data.environment, Calls(tool, turns), [Episode(task) for _ in range(64)], data.limits)
    seconds = time.perf_counter() - began
    data.teardown("fit")
    assert all(episode.score.metrics["tool_errors"] == 0 and episode.score.reward == 1 for episode in episodes)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    print(machine.describe())
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "functions.py")
        file.write_text(SOURCE)
        cases = {
            "starting 1 worker": lambda: start(file, 1),
            "starting 8 workers": lambda: start(file, 8),
            "64 plain calls, 8 workers": lambda: calls(file, "plain", 1, 8),
            "64 episodes of 3 async calls, 1 worker": lambda: calls(file, "waiting", 3, 1),
        }
        for name, case in cases.items():
            times = [case() for _ in range(repeats)]
            print(f"{name}: {median(times):.2f} s ({min(times):.2f} to {max(times):.2f})")


if __name__ == "__main__":
    main()
