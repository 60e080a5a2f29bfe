# DAPO on Countdown. A step samples up to max_draws batches of tasks, so it can take that much longer.
model:
  class_path: rlvr_lightning.modules.DAPO
  init_args:
    model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
    group_size: 8
    max_new_tokens: 48
    learning_rate: 1e-5
    updates_per_step: 2
    epsilon_high: 0.28
    max_draws: 3
    length_penalty: 0.1 # an untrained model's rewards are far below 1
data:
  class_path: rlvr_lightning.datamodules.CountdownDataModule
  init_args:
    reward: dense
    tasks_per_step: 8
trainer:
  max_steps: 35
