# On-policy distillation on Countdown. The teacher has the student's vocabulary, and scores the student's own replies.
# A starting point: the teacher should be good at the task, such as the model/ of an earlier run.
model:
  class_path: rlvr_lightning.modules.Distill
  init_args:
    model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
    teacher_name_or_path: HuggingFaceTB/SmolLM2-360M-Instruct
    group_size: 1
    max_new_tokens: 48
    learning_rate: 5e-5
data:
  class_path: rlvr_lightning.datamodules.CountdownDataModule
  init_args:
    tasks_per_step: 32
trainer:
  max_steps: 100
