"""Loads a compiled model and runs it. It imports nothing of the compiler."""
