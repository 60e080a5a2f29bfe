# rlvr-lightning pipeline --config shop.yaml --output runs/shop
stages:
  examples:
    command: collect
    data: &shop
      class_path: EnvironmentDataModule
      init_args: {environment: shop.Shop, tasks_per_step: 4, dev_size: 40}
    count: 40
  sft:
    command: fit
    model:
      class_path: SFT
      init_args: {model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct, max_new_tokens: 40, learning_rate: 2e-4}
    data:
      class_path: ConversationDataModule
      init_args: {environment: shop.Shop, train_file: "stage:examples", tasks_per_step: 4, dev_size: 40}
    trainer: {max_steps: 10}
  rl:
    command: fit
    model:
      class_path: CISPO
      init_args: {model_name_or_path: "stage:sft", max_new_tokens: 40, learning_rate: 3e-5, warmup_steps: 2}
    data: *shop
    trainer: {max_steps: 6}
