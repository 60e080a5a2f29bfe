# GRPO on GSM8K with a 0.5B model, for one GPU. It needs the `data` extra. It has been run only shortened, on a
# smaller model. The dev set is split off the training problems, so GSM8K's test problems choose nothing.
model:
  class_path: rlvr_lightning.modules.GRPO
  init_args:
    model_name_or_path: Qwen/Qwen2.5-0.5B-Instruct
    group_size: 8
    max_new_tokens: 512
    learning_rate: 2e-6
    warmup_steps: 10
data:
  class_path: rlvr_lightning.datamodules.PromptDataModule
  init_args:
    dataset: openai/gsm8k
    dataset_config: main
    system_prompt: Work the problem out step by step, and put the final number in \boxed{}.
    rewards: [number]
    tasks_per_step: 32
    dev_size: 300
trainer:
  max_steps: 450  # about two passes
  val_check_interval: 50
