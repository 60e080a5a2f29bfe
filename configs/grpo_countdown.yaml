# The published Countdown recipe: huggingface.co/s1lv3rj1nx/countdown-qwen2.5-0.5b-grpo-dense
# For its step reward, add: --data.reward step
model:
  class_path: rlvr_lightning.modules.GRPO
  init_args:
    model_name_or_path: Qwen/Qwen2.5-0.5B-Instruct
    group_size: 8
    temperature: 1.0
    max_new_tokens: 384
    learning_rate: 3e-6
    epsilon: 0.2
    beta: 0.04
    max_grad_norm: 1.0
data:
  class_path: rlvr_lightning.datamodules.CountdownDataModule
  init_args:
    reward: dense
    tasks_per_step: 8
    dev_size: 300
eval:
  max_new_tokens: 640
trainer:
  max_steps: 1500
  val_check_interval: 100
