# MaxRL on Countdown. Larger groups give more weight to rare successes.
model:
  class_path: rlvr_lightning.modules.MaxRL
  init_args:
    model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
    group_size: 16
    max_new_tokens: 24
    learning_rate: 1e-5
data:
  class_path: rlvr_lightning.datamodules.CountdownDataModule
  init_args:
    reward: dense
    tasks_per_step: 4
trainer:
  max_steps: 35
