"""Implements `mpkc bench`, `tune`, `verify`, `inspect` and `doctor`."""
