# PPO on Tic-Tac-Toe. A value head gives each token its baseline, so each game has a task of its own.
# A starting point: give it a model that knows the format, as --model.model_name_or_path. See benchmarks/README.md.
model:
  class_path: rlvr_lightning.modules.PPO
  init_args:
    model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
    max_new_tokens: 32
    beta: 0.02
    group_size: 1
    gae_lambda: 0.9
data:
  class_path: rlvr_lightning.datamodules.TicTacToeDataModule
  init_args:
    history: false
    epsilon_min: 0.3
    tasks_per_step: 64
trainer:
  max_steps: 100
