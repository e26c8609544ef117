"""Convolutions and pools over [batch, channels, ...], as a gather of each window and a matmul or a reduction."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mpkc.frontend import composites, indexing
from mpkc.frontend.node import Node
from mpkc.frontend.tracer import Tracer


class Window(NamedTuple):
    sizes: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    pads: Sequence[int]  # before each axis, then after each

    def keeping_size(self, x: Node, more_after: bool = True) -> "Window":
        """Padded so that the result has the input's size, divided by the stride."""
        axes = zip(x.shape[2:], self.sizes, self.strides, self.dilations, strict=True)
        totals = [max((n - 1) // stride * stride + (size - 1) * gap + 1 - n, 0) for n, size, stride, gap in axes]
        less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
        return self._replace(pads=less + more if more_after else more + less)


def _gathered(t: Tracer, x: Node, window: Window, fill: float) -> Node:
    """[batch, channels, the window's axes, the result's axes]."""
    count = len(window.sizes)
    for i in reversed(range(count)):
        x = indexing.pad(t, x, 2 + i, window.pads[i], window.pads[count + i], value=fill)
        within = np.arange(window.sizes[i]) * window.dilations[i]
        starts = np.arange(0, x.shape[2 + i] - within[-1], window.strides[i])
        x = t.take(x, t.literal(within[:, None] + starts), 2 + i)
    return t.transpose(x, [0, 1, *range(2, x.rank, 2), *range(3, x.rank, 2)])


def convolve(t: Tracer, x: Node, weight: Node, bias: Node | None, window: Window, groups: int) -> Node:
    patches, depth = _gathered(t, x, window, 0), math.prod(weight.shape[1:])
    product = t.matmul(t.reshape(weight, [groups, -1, depth]), t.reshape(patches, [x.shape[0], groups, depth, -1]))
    return composites.by_channel(t, t.reshape(product, (x.shape[0], -1, *patches.shape[x.rank :])), None, bias)


def max_pool(t: Tracer, x: Node, window: Window) -> Node:
    return t.reduce("max", _gathered(t, x, window, -math.inf), range(2, x.rank), keep=False)


def average_pool(t: Tracer, x: Node, window: Window, counts_padding: bool) -> Node:
    def total(values: Node, fill: float) -> Node:
        return t.reduce("sum", _gathered(t, values, window, fill), range(2, x.rank), keep=False)

    return t.apply("div", total(x, 0), total(t.broadcast(t.literal(1.0), (1, 1, *x.shape[2:])), counts_padding))
