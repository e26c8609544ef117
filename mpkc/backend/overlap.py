"""Finds the calls in which an input that is changed in place shares memory with another. Dynamo doesn't guard that."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import torch

from mpkc.frontend.torch.dry_run import Layout

MAX_REMEMBERED = 128


class OverlapCheck:
    """Takes the indices of the written arguments, of the other inputs, and of weights that don't move."""

    def __init__(
        self, arguments: Sequence[Any], written: Sequence[int], read: Sequence[int], weights: Sequence[int]
    ) -> None:
        spans = {i: Layout.of(arguments[i]).span * arguments[i].itemsize for i in (*written, *read, *weights)}
        self._written = [i for i in written if spans[i]]
        self._written_spans = [spans[i] for i in self._written]
        self._read = [(i, spans[i]) for i in read if spans[i]]
        self._weights = [(arguments[i].data_ptr(), spans[i]) for i in weights]
        # A KV cache stays where it is, so its ranges are sorted and compared with the weights only once.
        self._ranges: dict[tuple[int, ...], _Ranges] = {}

    def finds_overlap(self, arguments: Sequence[Any]) -> bool:
        addresses = tuple(map(torch.Tensor.data_ptr, [arguments[i] for i in self._written]))
        if (ranges := self._ranges.get(addresses)) is None:
            ranges = _Ranges(addresses, self._written_spans)
            if not ranges.are_disjoint() or any(ranges.meet(*weight) for weight in self._weights):
                return True
            if len(self._ranges) >= MAX_REMEMBERED:
                self._ranges.clear()
            self._ranges[addresses] = ranges
        return any(ranges.meet(arguments[i].data_ptr(), span) for i, span in self._read)


class _Ranges:
    def __init__(self, addresses: Sequence[int], spans: Sequence[int]) -> None:
        pairs = sorted(zip(addresses, spans, strict=True))
        self._starts = [address for address, _ in pairs]
        self._ends = [address + span for address, span in pairs]

    def are_disjoint(self) -> bool:
        return all(end <= start for end, start in zip(self._ends, self._starts[1:], strict=False))

    def meet(self, address: int, span: int) -> bool:
        """Tells whether the given bytes overlap one of the ranges, which must be disjoint."""
        earlier = bisect_left(self._starts, address + span)
        return earlier > 0 and self._ends[earlier - 1] > address
