# Give it as a second --config. The run starts a vLLM server that shares its GPU. See docs/vllm.md.
model:
  init_args:
    sampler: vllm
    vllm_options:
      flags: --gpu-memory-utilization 0.25 --max-model-len 4096
    max_episode_tokens: 4096
    micro_batch_tokens: 2048  # by default the update would count on the whole GPU
trainer:
  devices: 1
