# GSPO on Countdown. It differs from GRPO only from a step's second update on.
model:
  class_path: rlvr_lightning.modules.GSPO
  init_args:
    model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
    group_size: 8
    max_new_tokens: 24
    learning_rate: 1e-5
    updates_per_step: 2
    epsilon: 3e-4
    epsilon_high: 4e-4
data:
  class_path: rlvr_lightning.datamodules.CountdownDataModule
  init_args:
    reward: dense
    tasks_per_step: 8
trainer:
  max_steps: 35
