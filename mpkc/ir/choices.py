"""How tasks are implemented. No choice changes what they compute, beyond rounding."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias, get_args

from mpkc import _runtime
from mpkc.errors import InputError
from mpkc.support.arguments import require_range

HandOver: TypeAlias = Literal["data", "tile", "operator"]
Weights: TypeAlias = Literal["auto", "plain", "packed"]
MIN_RING_PAGES = 5  # A prefill linear holds four stages of the ring while a fifth loads.
MAX_PASS_GROUPS = 8


@dataclass(frozen=True)
class Choices:
    """The keys of `pass_groups` and `tiles` are the shapes of linears, such as "4096x12288"."""

    workers: int | None = None  # None takes as many as suit the GPU.
    weights: Weights = "auto"
    hand_over: HandOver = "data"
    loads_in_flight: int = 2
    ring_pages: int = _runtime.MAX_RING_PAGES
    attention_spans: int = 4  # Split-KV gives a task at least this many pages.
    pass_groups: Mapping[str, int] = field(
        default_factory=dict
    )  # A pass takes at most this many groups of 8 weight rows.
    tiles: Mapping[str, int] = field(default_factory=dict)  # A decode linear has at most this many tiles.

    def __post_init__(self) -> None:
        if self.hand_over not in get_args(HandOver):
            raise InputError(f"--hand-over must be data, tile or operator, not {self.hand_over}")
        if self.weights not in get_args(Weights):
            raise InputError(f"--weights must be auto, plain or packed, not {self.weights}")
        require_range("--workers", 1 if self.workers is None else self.workers, 1, _runtime.MAX_WORKERS)
        require_range("ring_pages", self.ring_pages, MIN_RING_PAGES, _runtime.MAX_RING_PAGES)
        require_range("loads_in_flight", self.loads_in_flight, 1, self.ring_pages - 1)
        require_range("attention_spans", self.attention_spans, 1, 1 << 16)
        for count in self.pass_groups.values():
            require_range("pass_groups", count, 1, MAX_PASS_GROUPS)
        for count in self.tiles.values():
            require_range("tiles", count, 1, _runtime.MAX_WORKERS)

    def changed(self, **changes: Any) -> "Choices":
        """None changes nothing, and a mapping adds its entries."""
        merged: dict[str, Any] = {
            name: {**getattr(self, name), **value} if isinstance(value, Mapping) else value
            for name, value in changes.items()
        }
        return replace(self, **{name: value for name, value in merged.items() if value is not None})
