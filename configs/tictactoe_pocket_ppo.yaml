# tictactoe_pocket.yaml with PPO in the place of CISPO, and half the episodes. benchmarks/README.md compares the two.
# Run it with: rlvr-lightning pipeline --config tictactoe_pocket_ppo.yaml --output runs/pocket_ppo
stages:
  base:
    command: init-model
    data: &games
      class_path: rlvr_lightning.datamodules.TicTacToeDataModule
      init_args: &rules
        history: false
        system_prompt: ""
        teacher_thinks: false
        numbered: true
    size:
      architecture: gpt2
      context: 64
      layers: 2
      heads: 8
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

  ppo:
    command: fit
    model:
      class_path: rlvr_lightning.modules.PPO
      init_args:
        model_name_or_path: stage:sft
        max_new_tokens: 7
        group_size: 1  # the value head gives the baseline
        gae_lambda: 0.9
        whiten: false
        beta: 0.02  # keeps every legal move in play; an entropy bonus would pay for garbled replies
        optimizer: torch.optim.Muon
        optimizer_args: {momentum: 0.9}
        learning_rate: 6e-3
        warmup_steps: 10
        schedule: linear
        decay_steps: 790
        final_rate_share: 0.03
        micro_batch_tokens: 8192
    data:
      class_path: rlvr_lightning.datamodules.TicTacToeDataModule
      init_args:
        <<: *rules
        tasks_per_step: 128
        epsilon_min: 0.3
        max_turns: 5
    trainer:
      max_steps: 800
      val_check_interval: 50
      precision: 32-true
      callbacks:
        - class_path: rlvr_lightning.callbacks.Revisit
          init_args: {below: 0.5}  # a loss earns 0.2 at most, and a draw about 0.7
