# The speed benchmark's Countdown prompt, and its trained model. Changing it changes what the figures mean.
seed_everything: 0
model:
  class_path: rlvr_lightning.modules.GRPO
  init_args:
    group_size: 8
    temperature: 1.0
    max_new_tokens: 24
    learning_rate: 1e-5
    beta: 0.0
    entropy_bonus: 0.0
    model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  class_path: rlvr_lightning.datamodules.CountdownDataModule
  init_args:
    system_prompt: |-
      Write one arithmetic expression that equals the target. Use each of the numbers exactly once, with only + - * / and brackets. Work it out briefly in <think> tags, then put the expression alone in <answer> tags, with no equals sign.
      For the numbers a, b, c, d, an answer looks like this: <answer>a + b - c + d</answer>
    reward: dense
    tasks_per_step: 8
    dev_size: 16
checkpoints:
  every_n_steps: 10
trainer:
  max_steps: 35
