"""Operators that several importers have, in primitives."""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate

import numpy as np

from mpkc.frontend.node import Node
from mpkc.frontend.tracer import Tracer, Value, axis_of


def unsqueeze(t: Tracer, x: Node, axes: Sequence[int]) -> Node:
    shape = list(x.shape)
    for axis in sorted(axis_of(axis, x.rank + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return t.reshape(x, shape)


def squeeze(t: Tracer, x: Node, axes: Iterable[int] | None) -> Node:
    chosen = range(x.rank) if axes is None else [axis_of(axis, x.rank) for axis in axes]
    return t.reshape(x, [size for axis, size in enumerate(x.shape) if size != 1 or axis not in chosen])


def swap_axes(t: Tracer, x: Node, first: int = -1, second: int = -2) -> Node:
    order = list(range(x.rank))
    order[first], order[second] = order[second], order[first]
    return t.transpose(x, order)


def split(t: Tracer, x: Node, sizes: int | Sequence[int], axis: int) -> list[Node]:
    """Into the given sizes, or into parts of one size of which the last may be shorter."""
    sizes = [sizes] * -(-x.shape[axis] // sizes) if isinstance(sizes, int) else sizes
    return [t.slice(x, axis, end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]


def repeat_each(t: Tracer, x: Node, count: int, axis: int) -> Node:
    after = axis_of(axis, x.rank) + 1
    wide = t.broadcast(unsqueeze(t, x, [after]), (*x.shape[:after], count, *x.shape[after:]))
    return t.reshape(wide, (*x.shape[: after - 1], x.shape[axis] * count, *x.shape[after:]))


def triangle(t: Tracer, x: Node, diagonal: int, upper: bool) -> Node:
    rows, columns = x.shape[-2:]
    above, edge = t.literal(np.arange(columns)), t.literal(np.arange(rows)[:, None] + diagonal)
    kept = t.apply("less_equal", edge, above) if upper else t.apply("less_equal", above, edge)
    return t.apply("where", kept, x, t.cast(t.literal(0), x.kind))


def clamp(t: Tracer, x: Node, low: Value | None, high: Value | None) -> Node:
    x = x if low is None else t.apply("maximum", x, low)
    return x if high is None else t.apply("minimum", x, high)


def leaky_relu(t: Tracer, x: Node, slope: float) -> Node:
    return t.apply("where", t.apply("less", x, 0.0), t.apply("mul", x, slope), x)


def gelu(t: Tracer, x: Node, approximate: str) -> Node:
    if approximate == "tanh":
        cubic = t.apply("mul", x, t.apply("add", 1.0, t.apply("mul", 0.044715, t.apply("mul", x, x))))
        step = t.apply("tanh", t.apply("mul", cubic, math.sqrt(2 / math.pi)))
    else:
        step = t.apply("erf", t.apply("mul", x, math.sqrt(0.5)))
    return t.apply("mul", t.apply("mul", x, 0.5), t.apply("add", step, 1.0))


def norm(
    t: Tracer, x: Node, first_axis: int, epsilon: float, gain: Node | None, bias: Node | None, centered: bool
) -> Node:
    axes = range(axis_of(first_axis, x.rank), x.rank)
    x = t.apply("sub", x, t.reduce("mean", x, axes)) if centered else x
    root = t.apply("sqrt", t.apply("add", t.reduce("mean", t.apply("mul", x, x), axes), epsilon))
    x = t.apply("mul", x, t.apply("reciprocal", root))
    x = t.apply("mul", x, gain) if gain else x
    return t.apply("add", x, bias) if bias else x


def attention(
    t: Tracer, query: Node, key: Node, value: Node, mask: Node | None, causal: bool, scale: float | None
) -> Node:
    """Over [..., heads, positions, dimensions]. `causal` counts from the first key."""
    if query.rank > 2 and (group := query.shape[-3] // key.shape[-3]) > 1:
        key, value = repeat_each(t, key, group, -3), repeat_each(t, value, group, -3)
    scores = t.apply("mul", t.matmul(query, swap_axes(t, key)), query.shape[-1] ** -0.5 if scale is None else scale)
    masks = [mask] if mask else []
    if causal:
        masks.append(triangle(t, t.broadcast(t.literal(True), scores.shape[-2:]), 0, upper=False))
    for one in masks:
        scores = t.apply("add", scores, t.apply("where", one, 0.0, -math.inf) if one.kind == "bool" else one)
    return t.matmul(t.along("softmax", scores, -1), value)
