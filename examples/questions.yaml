# A CSV and a reward function teach a chatty model to give the bare answer. Run it from this folder.
model:
  class_path: GRPO
  init_args:
    model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
    group_size: 8
    max_new_tokens: 10
    learning_rate: 2e-5
data:
  class_path: PromptDataModule
  init_args:
    train_file: questions.csv
    rewards: [reward.py:bare_answer]
    tasks_per_step: 4
    dev_size: 40
trainer:
  max_steps: 15
