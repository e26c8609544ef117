"""Holds what every other package shares: argument checks, files, limits and array types."""
