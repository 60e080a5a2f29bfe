"""The size of a long run's report, and how soon it opens: python benchmarks/report.py

The run is made up, in the shape of grpo_countdown.yaml's: 1,500 steps, 2 logged groups of 8 in each, replies of 384
tokens (taken as 4 characters each), and 300 dev tasks every 100 steps. Needs Playwright, and chromium on PATH.
"""

import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from rlvr_lightning.environments import Countdown
from rlvr_lightning.files import write_json, write_jsonl

STEPS, TOKENS, CURVES = 1500, 384, 30


def episode(rng: random.Random, name: str, task: dict, skill: float) -> dict:
    thought = " ".join(rng.choices(["12", "7", "+", "-", "*", "=", "try", "then", "is not", "target,"], k=2 * TOKENS))
    reply = f"<think>{thought[: 4 * TOKENS - 40]}</think>\n<answer>3 * 7 + 8</answer>"
    messages, right = [*Countdown().start(task), {"role": "assistant", "content": reply}], rng.random() < skill
    scores = {"reward": 1.0 if right else rng.random() / 2, "metrics": {"accuracy": right}}
    return {"id": name, "messages": messages, "completion": reply, "num_tokens": TOKENS, "cut_off": False, **scores}


def make_run(folder: Path) -> None:
    rng, rules = random.Random(0), Countdown()
    names = ["reward", "entropy", "equal_groups", "reply_tokens", *(f"other/{n}" for n in range(CURVES - 4))]
    steps = range(1, STEPS + 1)
    write_jsonl(folder / "metrics.jsonl", ({"step": s, **{f"train/{n}": rng.random() for n in names}} for s in steps))
    groups = [(step, group, rules.make_task(rng)) for step in steps for group in range(2)]
    rows = (
        {"step": step, "group": group, "advantage": rng.gauss(), **episode(rng, f"train-{step}-{group}", task, 0.2)}
        for step, group, task in groups
        for _ in range(8)
    )
    write_jsonl(folder / "episodes.jsonl", rows)
    tasks = rules.make_tasks(rng, 300, "dev")
    for step in range(0, STEPS + 1, 100):
        skill, metrics = 0.05 + 0.2 * step / STEPS, {"count": 300, "reward": rng.random()}
        for name in "accuracy", "accuracy/easy", "accuracy/medium", "accuracy/hard", "format_rate":
            metrics |= {name: skill, f"ci95_low/{name}": skill - 0.03, f"ci95_high/{name}": skill + 0.04}
        predictions = [episode(rng, f"dev-{place}", task, skill) for place, task in enumerate(tasks)]
        for place in folder, folder / "evaluations" / f"step-{step:06d}":
            write_jsonl(place / "predictions.jsonl", predictions)
            write_json(place / "metrics.json", metrics)


def seconds_to_open(report: Path) -> float:
    """In a new browser, from the start of navigation until the charts in view are drawn and the groups listed."""
    with sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=["--disable-background-networking"],
            chromium_sandbox=os.geteuid() != 0,
        )
        page = browser.new_page(viewport={"width": 1440, "height": 900})
        page.goto(report.as_uri(), wait_until="commit")
        page.wait_for_selector("body[data-ready]", state="attached")
        return float(page.get_attribute("body", "data-ready")) / 1000


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        run, report = Path(scratch, "run"), Path(scratch, "report.html")
        make_run(run)
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "rlvr_lightning", "report", run, "--output", report], check=True)
        written, times = time.perf_counter() - start, [seconds_to_open(report) for _ in range(5)]
        print(f"episodes.jsonl: {(run / 'episodes.jsonl').stat().st_size / 1e6:.0f} MB")
        print(f"report: {report.stat().st_size / 1e6:.2f} MB, written in {written:.1f} s")
        print(f"opens in {statistics.median(times):.2f} s (median of 5; {min(times):.2f} to {max(times):.2f})")
