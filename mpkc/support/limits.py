"""Sizes past which an input is refused at once, rather than worked on for hours. docs/limits.md lists them."""

from mpkc.errors import UnsupportedError

MOST_NODES = 1 << 20
MOST_ELEMENTS = 1 << 38  # of a tensor
MOST_INDEXED = (1 << 31) - 1  # elements of one in generated code, whose indices have 32 bits
MOST_TASKS = 1 << 20  # of one tGraph
MOST_DESCRIPTION_BYTES = 1 << 30  # of the JSON in a model's file
MOST_REQUESTS = 1 << 20


def require_within(count: int, most: int, what: str) -> None:
    """`what` has a place for the count."""
    if count > most:
        raise UnsupportedError(f"{what.replace('{}', f'{count:,}', 1)}, and mpkc takes {most:,} at most")
