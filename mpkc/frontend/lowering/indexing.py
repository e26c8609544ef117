"""Lowers the operators that only move elements to primitives."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from mpkc.frontend.trace.node import Node
from mpkc.frontend.trace.tracer import Tracer, Value, axis_of


def tile(t: Tracer, x: Node, repeats: Sequence[int]) -> Node:
    rank = max(x.rank, len(repeats))
    pairs = list(zip([1] * (rank - len(repeats)) + [*repeats], [1] * (rank - x.rank) + [*x.shape], strict=True))
    spread = t.reshape(x, [size for _, length in pairs for size in (1, length)])
    return t.reshape(t.broadcast(spread, [size for pair in pairs for size in pair]), map(math.prod, pairs))


def pad(t: Tracer, x: Node, axis: int, before: int, after: int, mode: Any = "constant", value: Value = 0) -> Node:
    """The modes are NumPy's, and a negative size crops."""
    axis = axis_of(axis, x.rank)
    sizes, length = (max(before, 0), max(after, 0)), x.shape[axis]
    if mode != "constant":
        return t.take(x, t.literal(np.pad(np.arange(max(-before, 0), length + min(after, 0)), sizes, mode)), axis)
    fill = t.cast(t.node_of(value), x.kind)
    if not x.size and (before or after):
        return t.broadcast(fill, (*x.shape[:axis], before + length + after, *x.shape[axis + 1 :]))
    front, back = ([t.broadcast(fill, (*x.shape[:axis], n, *x.shape[axis + 1 :]))] if n else [] for n in sizes)
    return t.slice(t.concat([*front, x, *back], axis), axis, max(-before, 0), sizes[0] + length + after)


def along_axis(t: Tracer, places: Node, axis: int) -> list[Node]:
    """Returns an index for each axis: `places` for one, and each element's own place for the others."""
    grids = [t.literal(grid) for grid in np.indices(places.shape, sparse=True)]
    grids[axis] = places
    return grids


def put_at(t: Tracer, x: Node, indices: Sequence[Node], values: Node, adds: bool = False) -> Node:
    """Writes the elements that `Tracer.index` would read."""
    sizes, rest = x.shape[: len(indices)], x.shape[len(indices) :]
    # Looking each index up wraps the negative ones, and checks its range.
    steps = (np.arange(size) * math.prod(sizes[axis + 1 :]) for axis, size in enumerate(sizes))
    parts = [t.take(t.literal(step), index, 0) for step, index in zip(steps, indices, strict=True)]
    places = indices[0] if len(indices) == 1 else reduce(partial(t.apply, "add"), parts)
    values = t.reshape(t.broadcast(values, places.shape + rest), (places.size, *rest))
    return t.reshape(t.put(t.reshape(x, (math.prod(sizes), *rest)), places, values, 0, adds), x.shape)


def scatter(t: Tracer, x: Node, places: Node, values: Node, axis: int, adds: bool = False) -> Node:
    """Writes the elements that a gather along the axis would read. Whole slices become one `put` along that axis."""
    axis, source = axis_of(axis, x.rank), places.inputs[0] if places.op == "broadcast" else places
    is_whole = places.shape == (*x.shape[:axis], source.size, *x.shape[axis + 1 :])
    if is_whole and source.rank >= x.rank - axis and source.shape[axis - x.rank] == source.size:
        return t.put(x, source, values, axis, adds)
    return put_at(t, x, along_axis(t, places, axis), values, adds) if places.size else x


def nonzero_places(t: Tracer, x: Node) -> list[Node]:
    return [t.take(t.nonzero(x), t.literal(axis), 0) for axis in range(x.rank)]


def _without_masks(t: Tracer, indices: Sequence[Node | None]) -> list[Node | None]:
    is_mask = [index is not None and index.kind == "bool" and not index.varies for index in indices]
    return [
        part
        for index, mask in zip(indices, is_mask, strict=True)
        for part in (nonzero_places(t, index) if index and mask else [index])
    ]


def _indexed_first(x: Node, indices: Sequence[Node | None]) -> tuple[list[int], list[Node], int]:
    """Returns the order that puts the indexed axes first, their indices, and where NumPy places the axes of those."""
    given = {axis: index for axis, index in enumerate(indices) if index}
    adjacent = max(given) - min(given) + 1 == len(given)
    return [*given, *(axis for axis in range(x.rank) if axis not in given)], [*given.values()], min(given) * adjacent


def index(t: Tracer, x: Node, indices: Sequence[Node | None]) -> Node:
    order, given, place = _indexed_first(x, _without_masks(t, indices))
    if len(given) == 1:
        return t.take(x, given[0], place)
    picked, new = t.index(t.transpose(x, order), given), max(index.rank for index in given)
    return t.transpose(picked, [*range(new, new + place), *range(new), *range(new + place, picked.rank)])


def index_put(t: Tracer, x: Node, indices: Sequence[Node | None], values: Node, accumulate: bool = False) -> Node:
    order, given, place = _indexed_first(x, indices)
    if len(given) == 1 and given[0].kind == "bool" and values.size == 1 and not accumulate:
        mask = t.reshape(given[0], given[0].shape + (1,) * (x.rank - place - given[0].rank))
        return t.apply("where", mask, t.cast(t.reshape(values, []), x.kind), x)
    order, given, place = _indexed_first(x, _without_masks(t, indices))
    shape = index(t, x, indices).shape
    values = t.reshape(t.broadcast(values, shape), shape)
    if len(given) == 1:
        return t.put(
            x, given[0], t.reshape(values, (*x.shape[:place], given[0].size, *x.shape[place + 1 :])), place, accumulate
        )
    new = max(index.rank for index in given)
    values = t.transpose(values, [*range(place, place + new), *range(place), *range(place + new, values.rank)])
    return t.transpose(put_at(t, t.transpose(x, order), given, values, accumulate), np.argsort(order).tolist())


def put_slice(t: Tracer, x: Node, axis: int, picked: range, values: Node) -> Node:
    """A write to an input or a buffer stays a `put`, which can be done in place."""
    axis = axis_of(axis, x.rank)
    values = t.broadcast(t.cast(values, x.kind), (*x.shape[:axis], len(picked), *x.shape[axis + 1 :]))
    if len(picked) < x.shape[axis] and (picked.step != 1 or x.op in ("input", "stored", "put") or not picked):
        return t.put(x, t.literal(np.array(picked, np.int64)), values, axis)
    parts = t.slice(x, axis, 0, picked.start), values, t.slice(x, axis, picked.start + len(picked), None)
    return t.concat([part for part in parts if part.size or part is values], axis)
