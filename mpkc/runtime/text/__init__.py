"""Text in and out of a model: its tokenizer, detokenizer and chat template. None needs torch or transformers."""
