"""Chat templates: between messages and the token ids that are sampled and trained on."""
