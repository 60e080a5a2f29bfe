# Give it as a second --config. Weights, gradients and optimizer state are sharded over the devices (FSDP2).
# The default is every GPU; for CPU ranks, or fewer GPUs, add --trainer.devices N.
model:
  init_args:
    activation_checkpointing: true
trainer:
  strategy: fsdp
