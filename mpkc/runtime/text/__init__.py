"""Holds a model's tokenizer, detokenizer and chat template. None needs torch or transformers."""
