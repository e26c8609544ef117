"""Tunes Python's garbage collector for work that makes many long-lived objects."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def rare_collections() -> Iterator[None]:
    """A full collection visits every task and every object of torch, and takes longer than most passes do."""
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000, 5, 1000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
