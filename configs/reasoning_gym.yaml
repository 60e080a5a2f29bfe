# One-digit sums from reasoning-gym. It needs the gym extra.
model:
  class_path: rlvr_lightning.modules.GRPO
  init_args:
    model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
    group_size: 16
    max_new_tokens: 12
    learning_rate: 1e-5
data:
  class_path: rlvr_lightning.datamodules.ReasoningGymDataModule
  init_args:
    tasks:
      - {name: chain_sum, args: {min_terms: 2, max_terms: 2, min_digits: 1, max_digits: 1}}
    # So small a model writes the tags only after seeing examples. These lie outside the task's range.
    system_prompt: |-
      State the final answer to the following arithmetic problem: 12 - 7 =
      <answer>5</answer>

      State the final answer to the following arithmetic problem: 10 + 3 =
      <answer>13</answer>

      State the final answer to the following arithmetic problem: 11 - 9 =
      <answer>2</answer>
    tasks_per_step: 4
    dev_size: 40
trainer:
  max_steps: 30
