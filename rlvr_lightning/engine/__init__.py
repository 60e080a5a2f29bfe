"""Model loading, the token tree, sampling and log-probabilities. It knows nothing of tasks."""
