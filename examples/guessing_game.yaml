# An environment of your own. Run it from this folder, where guessing_game.py is.
model:
  class_path: GRPO
  init_args:
    model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
    max_new_tokens: 16
data:
  class_path: EnvironmentDataModule
  init_args:
    environment: guessing_game.GuessingGame
    tasks_per_step: 4
    dev_size: 40
trainer:
  max_steps: 20
