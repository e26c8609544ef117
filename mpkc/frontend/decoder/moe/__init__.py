"""Recognises mixtures of experts."""
