"""Time and memory to load prompts: `python benchmarks/loading.py [COUNT ...]`. Linux only."""

import json
import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path

from rlvr_lightning.datamodules import PromptDataModule


def measure(count: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "prompts.jsonl")
        with path.open("w") as file:
            for n in range(count):
                prompt = f"A shop has {n} apples and gets {n % 97} more. How many has it now? Answer with a number."
                print(json.dumps({"prompt": prompt, "answer": str(n + n % 97)}), file=file)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        wall, cpu = time.perf_counter(), time.process_time()
        data = PromptDataModule(["exact_match"], train_file=str(path))
        data.setup("fit")
        data.state_dict()
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        added = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
        print(f"{count:>9,} prompts: {wall:.1f} s ({cpu:.1f} s of CPU), {added:.0f} MiB more at the peak", flush=True)


if __name__ == "__main__":
    for size in map(int, sys.argv[1:] or [100_000, 1_000_000]):
        process = multiprocessing.get_context("fork").Process(target=measure, args=(size,))  # a peak of its own
        process.start()
        process.join()
