"""Recognises causal attention and its KV cache."""
