# A small model learns Countdown in under ten minutes on a CPU.
model:
  class_path: rlvr_lightning.modules.RAFT
  init_args:
    model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
    group_size: 16
    max_new_tokens: 24
    learning_rate: 5e-5
    warmup_steps: 10
    schedule: linear
    decay_steps: 40
data:
  class_path: rlvr_lightning.datamodules.CountdownDataModule
  init_args:
    reward: dense
    tasks_per_step: 8
trainer:
  max_steps: 50
