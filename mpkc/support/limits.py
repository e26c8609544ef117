"""An input past these sizes is refused at once, rather than worked on for hours. docs/limits.md lists them."""

from mpkc.errors import UnsupportedError

MAX_NODES = 1 << 20
MAX_ELEMENTS = 1 << 38  # A tensor may have this many.
MAX_INDEXED = (1 << 31) - 1  # Generated code indexes a tensor's elements with 32 bits.
MAX_TASKS = 1 << 20  # One tGraph may have this many.
MAX_DESCRIPTION_BYTES = 1 << 30  # This bounds the JSON in a model's file.
MAX_REQUESTS = 1 << 20


def require_within(count: int, limit: int, what: str) -> None:
    """`what` has a place for the count."""
    if count > limit:
        raise UnsupportedError(f"{what.replace('{}', f'{count:,}', 1)}, and mpkc takes {limit:,} at most")
