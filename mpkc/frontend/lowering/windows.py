"""Lowers convolutions and pools over [batch, channels, ...] to a gather of each window and a matmul or a reduction."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mpkc.frontend.lowering import composites, indexing, resampling
from mpkc.frontend.trace.node import Node
from mpkc.frontend.trace.tracer import Tracer
from mpkc.support.arrays import Array


class Window(NamedTuple):
    sizes: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    pads: Sequence[int]  # The pads before each axis come first, then those after each.
    ceil_mode: bool = False  # If so, a last window may reach beyond the padding.

    @property
    def spans(self) -> list[int]:
        """A span is the length that a dilated window covers along one axis."""
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.sizes, self.dilations, strict=True)]

    def keeping_size(self, x: Node, more_after: bool = True) -> "Window":
        """Pads so that the result has the input's size, divided by the stride."""
        axes = zip(x.shape[2:], self.spans, self.strides, strict=True)
        totals = [max((length - 1) // stride * stride + span - length, 0) for length, span, stride in axes]
        return self.padded_by(totals, more_after)

    def padded_by(self, totals: Sequence[int], more_after: bool) -> "Window":
        """Splits each axis' total padding between its two ends."""
        less = [total // 2 for total in totals]
        more = [total - total // 2 for total in totals]
        return self._replace(pads=less + more if more_after else more + less)

    def transposed_lengths(self, x: Node, output_padding: Sequence[int]) -> list[int]:
        """Returns the spatial shape of a transposed convolution's result."""
        axes = zip(x.shape[2:], self.strides, self.spans, output_padding, strict=True)
        lengths = [(length - 1) * stride + span + extra for length, stride, span, extra in axes]
        return [length - self.pads[i] - self.pads[len(lengths) + i] for i, length in enumerate(lengths)]


def _gathered(t: Tracer, x: Node, window: Window, fill: float, fill_beyond: float) -> Node:
    """Returns [batch, channels, the window's axes, the result's axes].

    The padding holds `fill`, and what a window finds beyond it under `ceil_mode` holds `fill_beyond`.
    """
    count = len(window.sizes)
    if x.rank != count + 2 or min(*window.sizes, *window.strides, *window.dilations) < 1:
        raise ValueError(
            f"a window {list(window.sizes)} with strides {list(window.strides)} can't slide over its input"
        )
    overhangs = []
    for i, (stride, span) in enumerate(zip(window.strides, window.spans, strict=True)):
        end_of_input = window.pads[i] + x.shape[2 + i]
        x = indexing.pad(t, x, 2 + i, window.pads[i], window.pads[count + i], value=fill)
        overhang = (span - x.shape[2 + i]) % stride
        last_start = x.shape[2 + i] + overhang - span
        overhangs.append(overhang if window.ceil_mode and last_start < end_of_input else 0)
    for i in reversed(range(count)):
        x = indexing.pad(t, x, 2 + i, 0, overhangs[i], value=fill_beyond)
        within = np.arange(window.sizes[i]) * window.dilations[i]
        starts = np.arange(0, x.shape[2 + i] - within[-1], window.strides[i])
        x = t.take(x, t.literal(within[:, None] + starts), 2 + i)
    return t.transpose(x, [0, 1, *range(2, x.rank, 2), *range(3, x.rank, 2)])


def convolve(t: Tracer, x: Node, weight: Node, bias: Node | None, window: Window, groups: int) -> Node:
    patches = _gathered(t, x, window, 0, 0)
    batch, lengths = x.shape[0], patches.shape[x.rank :]
    patch_size = math.prod(weight.shape[1:])
    filters = t.reshape(weight, [groups, -1, patch_size])
    product = t.matmul(filters, t.reshape(patches, [batch, groups, patch_size, math.prod(lengths)]))
    return composites.by_channel(t, t.reshape(product, (batch, weight.shape[0], *lengths)), None, bias)


def convolve_transposed(
    t: Tracer, x: Node, weight: Node, bias: Node | None, window: Window, groups: int, lengths: Sequence[int]
) -> Node:
    """Multiplies each pixel by the weight [inputs, outputs of a group, ...], and adds the patches where they overlap.

    The result has the spatial shape `lengths`, and the window's padding is cut from its start.
    """
    batch, channels, *pixels = x.shape
    count, outputs = len(pixels), groups * weight.shape[1]
    if min(lengths) < 1:
        raise ValueError(f"its padding leaves a result of the spatial shape {list(lengths)}")
    filters = composites.swap_axes(t, t.reshape(weight, [groups, channels // groups, math.prod(weight.shape[1:])]))
    patches = t.matmul(filters, t.reshape(x, [batch, groups, channels // groups, math.prod(pixels)]))
    patches = t.reshape(patches, (batch, outputs, *window.sizes, *pixels))
    patches = t.transpose(patches, [0, 1, *(axis for i in range(count) for axis in (2 + i, 2 + count + i))])
    result = t.reshape(patches, (batch, outputs, *(size * n for size, n in zip(window.sizes, pixels, strict=True))))
    for i in range(count):
        result = resampling.sum_taps(t, result, 2 + i, *_overlaps(window, i, pixels[i], lengths[i]))
    return composites.by_channel(t, result, None, bias)


def _overlaps(window: Window, axis: int, pixels: int, length: int) -> tuple[Array, Array]:
    """Finds the elements of the patches [window, pixels] that land on each output, and marks the taps that exist."""
    offsets = np.arange(window.sizes[axis])[:, None]
    shifted = np.arange(length) + window.pads[axis] - offsets * window.dilations[axis]
    pixel, remainder = np.divmod(shifted, window.strides[axis])
    lands = (remainder == 0) & (pixel >= 0) & (pixel < pixels)
    # With a stride, most offsets miss any one output, so only as many taps are kept as the busiest output needs.
    kept = np.argsort(~lands, axis=0, kind="stable")[: max(lands.sum(0).max(), 1)]
    return np.take_along_axis(offsets * pixels + pixel, kept, 0), np.take_along_axis(lands, kept, 0)


def max_pool(t: Tracer, x: Node, window: Window) -> Node:
    return t.reduce("max", _gathered(t, x, window, -math.inf, -math.inf), range(2, x.rank), keep=False)


def sum_pool(t: Tracer, x: Node, window: Window, fill: float = 0) -> Node:
    return t.reduce("sum", _gathered(t, x, window, fill, 0), range(2, x.rank), keep=False)


def average_pool(t: Tracer, x: Node, window: Window, counts_padding: bool) -> Node:
    ones = t.broadcast(t.literal(1.0), (1, 1, *x.shape[2:]))
    return t.apply("div", sum_pool(t, x, window), sum_pool(t, ones, window, counts_padding))
