# The stages of tictactoe.yaml on a tiny model made from scratch: minutes on two CPU cores, with no download.
# Run it with: rlvr-lightning pipeline --config tictactoe_pocket.yaml --output runs/pocket
stages:
  base:
    command: init-model
    data: &games
      class_path: rlvr_lightning.datamodules.TicTacToeDataModule
      init_args: &rules
        history: false
        system_prompt: ""
        teacher_thinks: false
    size:
      layers: 3
      width: 96

  games:
    command: collect
    data: *games
    count: 200
    filters: [loss==0, format_rate==1]

  sft:
    command: fit
    model:
      class_path: rlvr_lightning.modules.SFT
      init_args:
        model_name_or_path: stage:base
        max_new_tokens: 7  # an empty think block and a move
        learning_rate: 3e-3
        warmup_steps: 20
        schedule: cosine
        decay_steps: 180
    data:
      class_path: rlvr_lightning.datamodules.ConversationDataModule
      init_args:
        train_file: stage:games
        tasks_per_step: 32
        environment:
          class_path: rlvr_lightning.environments.TicTacToe
          init_args: *rules
    trainer:
      max_steps: 200
      val_check_interval: 200
      precision: 32-true

  cispo1:
    command: fit
    model:
      class_path: rlvr_lightning.modules.CISPO
      init_args: &cispo
        model_name_or_path: stage:sft
        max_new_tokens: 7
        group_size: 8
        scale_rewards: false
        beta: 0.02  # keeps every legal move in play; an entropy bonus would pay for garbled replies
        learning_rate: 8e-4
        warmup_steps: 10
        schedule: linear
        decay_steps: 390
        final_rate_share: 0.4
        micro_batch_tokens: 8192
    data:
      class_path: rlvr_lightning.datamodules.TicTacToeDataModule
      init_args:
        <<: *rules
        tasks_per_step: 16
        epsilon_min: 0.4
        max_turns: 5
    trainer:
      max_steps: 400
      val_check_interval: 100
      precision: 32-true

  cispo2:
    command: fit
    model:
      class_path: rlvr_lightning.modules.CISPO
      init_args:
        <<: *cispo
        model_name_or_path: stage:cispo1
        temperature: 1.4  # by now the policy is too sure of itself to find its mistakes
        learning_rate: 6e-4
        decay_steps: 190
        final_rate_share: 0.05
    data:
      class_path: rlvr_lightning.datamodules.TicTacToeDataModule
      init_args:
        <<: *rules
        tasks_per_step: 24
        epsilon_min: 0.1
        epsilon_max: 0.8
        max_turns: 5
    trainer:
      max_steps: 200
      val_check_interval: 50
      precision: 32-true
