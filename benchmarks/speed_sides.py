"""One side of one case of speed.py, in a process of its own: `speed_sides.py SPEC_JSON RESULT_FILE`."""

import json
import resource
import sys
import tempfile
import time
from statistics import fmean
from typing import Any

import scripted_play
import torch

from rlvr_lightning.datamodules import CountdownDataModule, EnvironmentDataModule, TicTacToeDataModule
from rlvr_lightning.files import write_json

GROUP_SIZE = 8
# The optimizer does all its work, yet both sides keep sampling from the policy that the case names.
LEARNING_RATE = 1e-9


def data_of(spec: dict[str, Any]) -> EnvironmentDataModule:
    if spec["task"] == "tictactoe":
        return TicTacToeDataModule(tasks_per_step=4, epsilon_min=0.2, epsilon_max=0.7, max_turns=7, seed=0)
    return CountdownDataModule(train_file=spec["puzzles"], tasks_per_step=8, dev_size=1, seed=0)


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def ours(spec: dict[str, Any]) -> dict[str, Any]:
    from lightning.pytorch import Callback, Trainer

    from rlvr_lightning.modules import CISPO, GRPO

    marks, steps = [], []

    class Clock(Callback):
        def on_train_start(self, *_: Any) -> None:
            marks.append(now())

        def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
            marks.append(now())
            steps.append(outputs["metrics"])

    if spec["task"] == "tictactoe":
        scripted_play.install()
    module = (CISPO if spec["task"] == "tictactoe" else GRPO)(
        spec["model"],
        group_size=GROUP_SIZE,
        max_new_tokens=spec["max_new_tokens"],
        beta=spec["beta"],
        lora_rank=spec["lora_rank"],
        learning_rate=LEARNING_RATE,
        token_tree=spec["side"] == "tree",
    )
    trainer = Trainer(
        max_steps=spec["steps"] + 1,
        precision=spec["precision"],
        devices=1,
        callbacks=[Clock()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, datamodule=data_of(spec))
    assert module.policy.on_tree == (spec["side"] == "tree")
    means = {name.removeprefix("train/"): fmean(step.get(name, 0) for step in steps[1:]) for name in steps[-1]}
    return {"marks": marks, **means}


def trl(spec: dict[str, Any]) -> dict[str, Any]:
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    data, marks, lengths, rewards = data_of(spec), [], [], []
    environment, count = data.environment, data.tasks_per_step * GROUP_SIZE
    tasks = [task for step in range(spec["steps"] + 1) for task in data.train_tasks(step)]

    def reward(completions: list[Any], completion_ids: list[Any], task: list[Any], **_: Any) -> list[float]:
        lengths.append(fmean(map(len, completion_ids)))
        scores = [
            environment.score(t, [reply[0]["content"]]).reward for t, reply in zip(task, completions, strict=True)
        ]
        rewards.append(fmean(scores))
        return scores

    class Clock(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            marks.append(now())

        on_step_end = on_train_begin

    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            output_dir=folder,
            max_steps=spec["steps"] + 1,
            num_generations=GROUP_SIZE,
            per_device_train_batch_size=spec["trl_micro_batch"],
            gradient_accumulation_steps=count // spec["trl_micro_batch"],
            max_completion_length=spec["max_new_tokens"],
            beta=spec["beta"],
            loss_type="grpo",
            learning_rate=LEARNING_RATE,
            optim="adamw_torch_fused",
            gradient_checkpointing=spec["trl_checkpointing"],
            bf16=spec["precision"] == "bf16-mixed",
            use_cpu=not torch.cuda.is_available(),
            model_init_kwargs={"dtype": torch.float32},
            shuffle_dataset=False,
            save_strategy="no",
            report_to="none",
            seed=0,
        )
        rank = spec["lora_rank"]
        GRPOTrainer(
            spec["model"],
            reward,
            config,
            Dataset.from_list([{"prompt": environment.start(task), "task": task} for task in tasks]),
            callbacks=[Clock()],
            peft_config=LoraConfig(r=rank, lora_alpha=32, target_modules="all-linear") if rank else None,
        ).train()
    return {"marks": marks, "reply_tokens": fmean(lengths[1:]), "reward": fmean(rewards[1:])}


def peak_gib() -> float:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (30 if sys.platform == "darwin" else 20)


if __name__ == "__main__":
    spec = json.loads(sys.argv[1])
    result = (trl if spec["side"] == "trl" else ours)(spec)
    marks = result.pop("marks")
    seconds = [end - start for start, end in zip(marks, marks[1:], strict=False)]
    write_json(
        sys.argv[2], {"spec": spec, "warm_up": seconds[0], "seconds": seconds[1:], "peak_gib": peak_gib(), **result}
    )
