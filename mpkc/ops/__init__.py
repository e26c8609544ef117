"""One file for each family of operators: shapes, NumPy meaning, tiles, regions and cost."""
