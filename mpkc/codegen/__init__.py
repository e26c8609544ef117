"""Writes the output folder: weights, graph.bin, CUDA source and the library."""
