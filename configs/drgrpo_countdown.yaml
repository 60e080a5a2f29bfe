# DrGRPO on Countdown. Advantages are not scaled, and the loss has a constant divisor.
model:
  class_path: rlvr_lightning.modules.DrGRPO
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
