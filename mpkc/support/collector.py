"""Tunes Python's garbage collector for work that makes many long-lived objects."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

RARE_THRESHOLDS = (100_000, 5, 1000)


@contextmanager
def rare_collections() -> Iterator[None]:
    """A full collection visits every task and every object of torch, and takes longer than most passes do."""
    thresholds = gc.get_threshold()
    if thresholds[0] >= RARE_THRESHOLDS[0]:
        # Another thread's compile may have raised them. Restoring those after it has ended would keep them for good.
        yield
        return
    gc.set_threshold(*RARE_THRESHOLDS)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
