"""Resizes tensors, and moves pixels between space and channels.

A resize works on one axis at a time, as gathers with constant indices and a weighted sum. A matmul could do the same,
but its operands would be rounded to 16 bits.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from mpkc.frontend.lowering import composites
from mpkc.frontend.trace.node import Node
from mpkc.frontend.trace.tracer import Tracer
from mpkc.support.arrays import Array
from mpkc.support.limits import MAX_ELEMENTS, require_within

# A sum of up to this many taps is elementwise work, which fuses with its neighbours. A longer one is a reduction.
MAX_UNROLLED_TAPS = 4


class Filter(NamedTuple):
    """An interpolation kernel. It weighs an element by its distance from a sample, and is zero from `radius` on."""

    radius: int
    weight_at: Callable[[Array], Array]


LINEAR = Filter(1, lambda distance: np.maximum(1 - distance, 0))


def cubic(a: float) -> Filter:
    """Returns Keys' cubic kernel, whose slope at distance 1 is `a`."""

    def weight_at(distance: Array) -> Array:
        inner = ((a + 2) * distance - (a + 3)) * distance**2 + 1
        outer = a * (distance - 1) * (distance - 2) ** 2
        return np.where(distance <= 1, inner, np.where(distance < 2, outer, 0))

    return Filter(2, weight_at)


def output_indices(length: int) -> Array:
    """Counts along a resized axis in float32, in which both ONNX Runtime and PyTorch compute coordinates."""
    require_within(length, MAX_ELEMENTS, "a resized axis has {} elements")
    return np.arange(length, dtype=np.float32)


def along(t: Tracer, values: Array, x: Node, axis: int) -> Node:
    """Makes a constant whose last axis broadcasts along that axis of `x`."""
    return t.literal(values.reshape(values.shape + (1,) * (x.rank - 1 - axis)))


def pick(t: Tracer, x: Node, axis: int, indices: Array) -> Node:
    """Gathers along an axis. An index beyond an edge takes the element at that edge."""
    length = x.shape[axis]
    indices = np.clip(indices, 0, length - 1).astype(np.int64)
    repeats = len(indices) // max(length, 1)
    # An enlargement by a whole factor needs no table of indices.
    if repeats and np.array_equal(indices, np.arange(length).repeat(repeats)):
        return composites.repeat_each(t, x, repeats, axis)
    return t.take(x, t.literal(indices), axis)


def sum_taps(t: Tracer, x: Node, axis: int, indices: Array, weights: Array) -> Node:
    """Computes the sum of `weights[k, i] * x[indices[k, i]]` over the taps k. Boolean weights select their taps."""
    indices = np.clip(indices, 0, x.shape[axis] - 1)

    def weighted(taps: Node, tap_weights: Array) -> Node:
        if np.all(tap_weights == 1):
            return taps
        factors = along(t, tap_weights, x, axis)
        return t.apply("where", factors, taps, 0.0) if factors.kind == "bool" else t.apply("mul", taps, factors)

    if len(indices) > MAX_UNROLLED_TAPS:
        return t.reduce("sum", weighted(t.take(x, t.literal(indices), axis), weights), [axis], keep=False)
    terms = [weighted(pick(t, x, axis, row), tap_weights) for row, tap_weights in zip(indices, weights, strict=True)]
    return reduce(partial(t.apply, "add"), terms)


def interpolate(
    t: Tracer, x: Node, axis: int, coordinates: Array, kernel: Filter, stretch: float = 1, exclude_outside: bool = False
) -> Node:
    """Samples an axis at fractional coordinates.

    A `stretch` above 1 widens the kernel, which is antialiasing. Taps beyond an edge take the element at that edge,
    or get no weight with `exclude_outside`.
    """
    if x.kind != "float":
        raise ValueError("only floats can be interpolated; cast its input, or resize to the nearest element")
    coordinates = coordinates.astype(np.float64)
    reach = kernel.radius * stretch
    indices = np.floor(coordinates - reach).astype(np.int64) + 1 + np.arange(math.ceil(2 * reach))[:, None]
    weights = kernel.weight_at(np.abs(indices - coordinates) / stretch)
    if exclude_outside:
        weights = np.where((indices >= 0) & (indices < x.shape[axis]), weights, 0)
    totals = weights.sum(0)
    weights = weights / np.where(totals == 0, 1, totals)
    is_used = weights.any(1) | (np.arange(len(weights)) == 0)
    return sum_taps(t, x, axis, indices[is_used], weights[is_used])


def depth_to_space(t: Tracer, x: Node, block: int, channels_first: bool) -> Node:
    """Moves channels into blocks of pixels. They count as [channel, row, column], or else as [row, column, channel]."""
    *leading, depth, height, width = x.shape
    batch, channels = math.prod(leading), depth // block**2
    if channels_first:
        blocks = t.transpose(t.reshape(x, (batch, channels, block, block, height, width)), [0, 1, 4, 2, 5, 3])
    else:
        blocks = t.transpose(t.reshape(x, (batch, block, block, channels, height, width)), [0, 3, 4, 1, 5, 2])
    return t.reshape(blocks, (*leading, channels, height * block, width * block))


def space_to_depth(t: Tracer, x: Node, block: int, channels_first: bool) -> Node:
    """Undoes `depth_to_space`."""
    *leading, channels, height, width = x.shape
    rows, columns = height // block, width // block
    blocks = t.reshape(x, (math.prod(leading), channels, rows, block, columns, block))
    blocks = t.transpose(blocks, [0, 1, 3, 5, 2, 4] if channels_first else [0, 3, 5, 1, 2, 4])
    return t.reshape(blocks, (*leading, channels * block**2, rows, columns))
