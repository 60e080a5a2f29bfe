# Makes the speed benchmark's Tic-Tac-Toe model: just enough SFT on the solver's games to play well-formed moves.
seed_everything: 0
model:
  class_path: rlvr_lightning.modules.SFT
  init_args:
    max_new_tokens: 32
    learning_rate: 2e-4
    model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  class_path: rlvr_lightning.datamodules.ConversationDataModule
  init_args:
    environment:
      class_path: rlvr_lightning.environments.TicTacToe
      init_args:
        exact: false
    tasks_per_step: 3
    dev_size: 1
checkpoints:
  every_n_steps: 10
trainer:
  max_steps: 24
