"""Passes that rewrite the Graph of operators."""
