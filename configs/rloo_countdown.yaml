# RLOO on Countdown. Each episode's baseline is the mean reward of the others in its group.
model:
  class_path: rlvr_lightning.modules.RLOO
  init_args:
    model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
    group_size: 8
    max_new_tokens: 24
    learning_rate: 1e-5
data:
  class_path: rlvr_lightning.datamodules.CountdownDataModule
  init_args:
    reward: dense
    tasks_per_step: 8
trainer:
  max_steps: 35
