"""Recognises a graph that treats each row of its inputs alone."""
