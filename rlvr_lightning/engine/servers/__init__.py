"""Sampling on vLLM servers. Only HTTP is spoken, so vLLM itself is never imported."""
