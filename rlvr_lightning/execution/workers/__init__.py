"""Where rewards and tools run: in fresh processes that can be killed, and started again."""
