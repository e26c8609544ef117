"""Operators that several importers have, spelled in primitives."""
