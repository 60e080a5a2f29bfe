# Give it as a second --config. Each device holds the whole model and takes a share of the episodes.
# The default is every GPU; for CPU ranks, or fewer GPUs, add --trainer.devices N.
trainer:
  strategy: ddp
