"""Training from Python, with no config: python plain_trainer.py [MODEL]"""

import sys

from lightning.pytorch import Trainer

from rlvr_lightning.callbacks import CollapseWarnings, GreedyEval, Progress, RunLog
from rlvr_lightning.datamodules import CountdownDataModule
from rlvr_lightning.modules import GRPO

if __name__ == "__main__":
    model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    module = GRPO(model, group_size=4, max_new_tokens=24, learning_rate=1e-5)
    data = CountdownDataModule(tasks_per_step=2, dev_size=8)
    scores = GreedyEval()  # it also leaves best.ckpt, last.ckpt and model/ in a new folder under runs/
    trainer = Trainer(
        max_steps=3, default_root_dir="runs", callbacks=[scores, RunLog(), Progress(), CollapseWarnings()]
    )
    trainer.fit(module, datamodule=data)
    print(f"Best dev reward: {scores.history[scores.best_step]['reward']:.3f}")
