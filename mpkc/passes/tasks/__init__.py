"""Passes that cut a Graph into tasks, and order them."""
