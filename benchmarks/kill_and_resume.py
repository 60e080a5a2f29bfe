"""SIGKILL a small run at random moments, start it again each time, and compare it with the unbroken run.

python benchmarks/kill_and_resume.py [--kills 30] [--seed 0]
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")
sys.path.append(
    str(Path(__file__).parents[1] / "tests/helpers")
)  # the small model, its task, and processes that start fast

from processes import Process, command


def kill_and_resume(root: Path, model: str, kills: int, seed: int) -> dict:
    from small_runs import differences, lines, recipe

    from rlvr_lightning.runs.checkpoints import read_checkpoint
    from rlvr_lightning.runs.folder import step_of

    rng, steps, whole, broken = random.Random(seed), 5 * kills, root / "whole", root / "broken"
    fit = ["fit", *recipe(model, beta=0.1), "--trainer.max_steps", steps, "--trainer.val_check_interval", 4]
    fit += ["--checkpoints.every_n_steps", 2, "--output"]
    with Process(command, *fit, whole) as process:
        assert process.wait() == 0, process.output
    step_time = sorted(row["train/time/step"] for row in lines(whole / "metrics.jsonl"))[steps // 2]

    draft, resumed_from, during_saves = broken / ".last.ckpt.partial", [], 0

    def stamp() -> int | None:
        try:
            return draft.stat().st_mtime_ns
        except FileNotFoundError:
            return None

    for kill in range(kills):
        stale = stamp()
        with Process(command, *fit, broken) as process:
            process.wait_for(lambda: "Run folder" in process.output)
            time.sleep(rng.uniform(0, 6 * step_time))
            if kill % 3 == 2:  # saves are short, so every third kill waits for one
                process.wait_for(lambda stale=stale: stamp() not in (None, stale))
            process.process.kill()
            if (code := process.wait()) == 0:
                break
            assert code == -9, process.output
        during_saves += stamp() not in (None, stale)
        for path in broken.glob("*.ckpt"):
            read_checkpoint(path, mmap=False)
        resumed_from.append(step_of(broken / "last.ckpt"))
    with Process(command, *fit, broken) as process:
        assert process.wait() == 0, process.output
    return {
        "steps": steps,
        "kills": len(resumed_from),
        "during_saves": during_saves,
        "resumed_from": resumed_from,
        "differences": differences(whole, broken),
    }


if __name__ == "__main__":
    from tiny import save_model

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        result = kill_and_resume(Path(folder), save_model(Path(folder, "model")), options.kills, options.seed)
    print(json.dumps(result))
    sys.exit(bool(result["differences"]) or result["kills"] < options.kills)
