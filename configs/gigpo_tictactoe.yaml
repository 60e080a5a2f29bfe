# GiGPO on Tic-Tac-Toe. A move is also compared with the group's other moves from the same board.
# A starting point: give it a model that knows the format, as --model.model_name_or_path. See benchmarks/README.md.
model:
  class_path: rlvr_lightning.modules.GiGPO
  init_args:
    model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
    max_new_tokens: 32
    beta: 0.02
    discount: 0.95
data:
  class_path: rlvr_lightning.datamodules.TicTacToeDataModule
  init_args:
    history: false
    epsilon_min: 0.3
    tasks_per_step: 8
trainer:
  max_steps: 100
