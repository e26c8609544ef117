"""Recognises mixture-of-experts (MoE) blocks."""
