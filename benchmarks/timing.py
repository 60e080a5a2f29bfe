"""Times the steps of one of our modules in a plain Trainer."""

from itertools import zip_longest
from statistics import fmean
from typing import Any

import machine

GROUP_SIZE = 8
# The optimizer does all its work, yet every side keeps sampling from the policy that the case names.
LEARNING_RATE = 1e-9


def summary(marks: list[float]) -> dict[str, Any]:
    seconds = [end - start for start, end in zip(marks, marks[1:], strict=False)]
    return {"warm_up": seconds[0], "seconds": seconds[1:] or seconds, "peak_gib": machine.peak_gib()}


def timed_fit(module: Any, data: Any, steps: int, precision: str, never_stop: bool = False) -> dict[str, Any]:
    """One step of warm-up and `steps` more. With `never_stop`, every reply runs to the limit."""
    from lightning.pytorch import Callback, Trainer

    marks, rows = [], []

    class Clock(Callback):
        def on_train_start(self, *_: Any) -> None:
            if never_stop:
                module.chat.stop_ids = frozenset({module.policy.network.config.vocab_size - 1})  # a rare token
            marks.append(machine.now())

        def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
            marks.append(machine.now())
            turns = zip_longest(*([len(t.ids) for t in e.turns] for g in outputs["groups"] for e in g), fillvalue=0)
            rows.append(outputs["metrics"] | {"positions": sum(map(max, turns))})

    module.learning_rate = LEARNING_RATE
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    Trainer(max_steps=steps + 1, precision=precision, devices=1, callbacks=[Clock()], **quiet).fit(module, data)
    assert module.policy.on_tree == module.token_tree
    result = summary(marks)
    result |= {name.removeprefix("train/"): fmean(row.get(name, 0) for row in rows[1:] or rows) for name in rows[-1]}

    weights = sum(parameter.numel() for parameter in module.parameters())
    trained = sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)
    per_token = (4 if module.lora_rank else 6) + (2 if module.beta else 0)
    flops = weights * (2 * result["tokens/sampled"] + per_token * result["tokens/trained"])
    reads = weights * (2 if precision == "bf16-mixed" else 4) * result["positions"] + 4 * trained
    return result | machine.floor(flops, reads, precision)
