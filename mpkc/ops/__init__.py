"""Each file defines a family of operators: their shapes, NumPy reference, tiles, regions and cost."""
