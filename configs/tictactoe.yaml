# The published Tic-Tac-Toe recipe: huggingface.co/anakin87/LFM2-2.6B-mr-tictactoe
# Run it with: rlvr-lightning pipeline --config tictactoe.yaml --output runs/tictactoe
# The solver teaches. For the published teacher, add: --endpoint.base_url URL --endpoint.model gpt-5-mini
stages:
  games:
    command: collect
    data:
      class_path: rlvr_lightning.datamodules.TicTacToeDataModule
    count: 200
    filters: [loss==0, format_rate==1]

  sft:
    command: fit
    model:
      class_path: rlvr_lightning.modules.SFT
      init_args:
        model_name_or_path: LiquidAI/LFM2-2.6B
        learning_rate: 1e-5
        max_episode_tokens: 700
        max_new_tokens: 128
    data:
      class_path: rlvr_lightning.datamodules.ConversationDataModule
      init_args:
        train_file: stage:games
        tasks_per_step: 32
        environment:
          class_path: rlvr_lightning.environments.TicTacToe
    trainer:
      max_steps: 30

  cispo1:
    command: fit
    model:
      class_path: rlvr_lightning.modules.CISPO
      init_args:
        model_name_or_path: stage:sft
        lora_rank: 8
        lora_alpha: 32
        learning_rate: 5e-5
        group_size: 8
        scale_rewards: false
        max_new_tokens: 128
    data:
      class_path: rlvr_lightning.datamodules.TicTacToeDataModule
      init_args:
        tasks_per_step: 32
        epsilon_min: 0.2
        epsilon_max: 0.7
        max_turns: 7
    trainer:
      max_steps: 600

  cispo2:
    command: fit
    model:
      class_path: rlvr_lightning.modules.CISPO
      init_args:
        model_name_or_path: stage:cispo1  # with the first adapter merged in
        lora_rank: 8
        lora_alpha: 32
        learning_rate: 3e-5
        group_size: 8
        scale_rewards: false
        temperature: 1.25
        max_new_tokens: 64
    data:
      class_path: rlvr_lightning.datamodules.TicTacToeDataModule
      init_args:
        tasks_per_step: 60
        epsilon_min: 0.0
        epsilon_max: 0.25
        max_turns: 7
    trainer:
      max_steps: 400
