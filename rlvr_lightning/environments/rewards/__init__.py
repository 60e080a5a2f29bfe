"""Reward functions: finding them by name, calling them, and the ready-made ones."""
