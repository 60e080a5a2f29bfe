# CISPO on Countdown. The cap acts only from a step's second update on.
model:
  class_path: rlvr_lightning.modules.CISPO
  init_args:
    model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
    group_size: 8
    max_new_tokens: 24
    learning_rate: 1e-5
    updates_per_step: 2
    cap: 5.0
data:
  class_path: rlvr_lightning.datamodules.CountdownDataModule
  init_args:
    reward: dense
    tasks_per_step: 8
trainer:
  max_steps: 35
