"""Reads and writes an output folder. It imports nothing of the compiler."""
