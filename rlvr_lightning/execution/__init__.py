"""Running the user's code, and a model's: loading it, time limits, worker processes and the sandbox."""
