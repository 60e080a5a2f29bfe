# Give it as a second --config. Of 8 GPUs, the first 3 train, and the run starts a server on each of the others.
model:
  init_args:
    sampler: vllm
    vllm_options:
      devices: [3, 4, 5, 6, 7]
    max_lag: 1
trainer:
  strategy: fsdp
  devices: 3
