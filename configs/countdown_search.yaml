# A tiny model, made from scratch, learns to write a search: SFT on an imperfect searcher's traces, and then RL.
# Run it with: rlvr-lightning pipeline --config countdown_search.yaml --output runs/search
# The RL stage does not yet improve on SFT: see docs/results.md.
stages:
  base:
    command: init-model
    data: &puzzles
      class_path: rlvr_lightning.datamodules.EnvironmentDataModule
      init_args:
        environment: &countdown
          class_path: rlvr_lightning.environments.SearchCountdown
          init_args: {system_prompt: "", reward: step}
        tasks_per_step: 16
        dev_size: 500
    size: {layers: 4, width: 128, heads: 4, context: 256}

  traces:
    command: collect
    data: *puzzles
    count: 150000
    filters: [accuracy==1]  # dead ends stay in them, but a student never learns to give up

  sft:
    command: fit
    model:
      class_path: rlvr_lightning.modules.SFT
      init_args:
        model_name_or_path: stage:base
        max_new_tokens: 128
        optimizer: torch.optim.Muon
        optimizer_args: {momentum: 0.9}
        learning_rate: 4e-3
        warmup_steps: 30
        schedule: linear
        decay_steps: 2470
        final_rate_share: 0.02
    data:
      class_path: rlvr_lightning.datamodules.ConversationDataModule
      init_args:
        train_file: stage:traces
        environment: *countdown
        tasks_per_step: 40
        dev_size: 500
    trainer:
      max_steps: 2500
      val_check_interval: 500
      precision: 32-true

  rl:
    command: fit
    model:
      class_path: rlvr_lightning.modules.CISPO
      init_args:
        model_name_or_path: stage:sft
        max_new_tokens: 128
        group_size: 8
        optimizer: torch.optim.Muon
        optimizer_args: {momentum: 0.9}
        learning_rate: 3e-4
        warmup_steps: 10
        schedule: linear
        decay_steps: 390
        final_rate_share: 0.05
        micro_batch_tokens: 4096
    data:
      class_path: rlvr_lightning.datamodules.EnvironmentDataModule
      init_args:
        environment: *countdown
        tasks_per_step: 32
        dev_size: 500
    trainer:
      max_steps: 400
      val_check_interval: 50
      precision: 32-true
