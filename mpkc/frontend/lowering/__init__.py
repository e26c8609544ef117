"""Lowers the operators that several importers share to primitives."""
