"""Lowers the composite operators that several importers share, such as norms and attention, to primitives."""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate

import numpy as np

from mpkc.frontend.trace.node import Node
from mpkc.frontend.trace.tracer import Tracer, Value, axis_of


def unsqueeze(t: Tracer, x: Node, axes: Sequence[int]) -> Node:
    shape = list(x.shape)
    for axis in sorted(axis_of(axis, x.rank + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return t.reshape(x, shape)


def squeeze(t: Tracer, x: Node, axes: Iterable[int] | None) -> Node:
    chosen = range(x.rank) if axes is None else [axis_of(axis, x.rank) for axis in axes]
    t.step.unsqueezed_sizes += [size for axis, size in enumerate(x.shape) if size != 1 and axis in chosen]
    return t.reshape(x, [size for axis, size in enumerate(x.shape) if size != 1 or axis not in chosen])


def swap_axes(t: Tracer, x: Node, first: int = -1, second: int = -2) -> Node:
    order = list(range(x.rank))
    order[first], order[second] = order[second], order[first]
    return t.transpose(x, order)


def split(t: Tracer, x: Node, sizes: int | Sequence[int], axis: int) -> list[Node]:
    """Splits into the given sizes, or into parts of one size of which the last may be shorter."""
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


def unless_training(x: Node, training: object) -> Node:
    if training:
        raise ValueError("it is in training mode; call model.eval() before exporting")
    return x


def clamp(t: Tracer, x: Node, low: Value | None, high: Value | None) -> Node:
    x = x if low is None else t.apply("maximum", x, low)
    return x if high is None else t.apply("minimum", x, high)


def leaky_relu(t: Tracer, x: Node, slope: Value) -> Node:
    return t.apply("where", t.apply("less", x, 0.0), t.apply("mul", x, slope), x)


def negated(t: Tracer, function: str, *values: Value) -> Node:
    return t.apply("not", t.apply(function, *values))


def reversed_order(t: Tracer, x: Node) -> Node:
    """Reverses the order of values. The minimum integer can't be negated, so integers are complemented."""
    return t.apply("sub", -1, x) if x.kind == "int" else t.apply("not" if x.kind == "bool" else "neg", x)


def is_nan(t: Tracer, x: Node) -> Node:
    return negated(t, "equal", x, x)


def sign(t: Tracer, x: Node) -> Node:
    return t.apply("where", t.apply("less", 0, x), 1, t.apply("where", t.apply("less", x, 0), -1, x))


def silu(t: Tracer, x: Node, slope: float = 1) -> Node:
    return t.apply("mul", x, t.apply("sigmoid", t.apply("mul", x, slope)))


def elu(t: Tracer, x: Node, alpha: float, scale: float = 1, input_scale: float = 1) -> Node:
    below = t.apply("mul", t.apply("expm1", t.apply("mul", x, input_scale)), alpha)
    return t.apply("mul", t.apply("where", t.apply("less", 0.0, x), x, below), scale)


def softplus(t: Tracer, x: Node) -> Node:
    return t.apply(
        "add", t.apply("maximum", x, 0.0), t.apply("log1p", t.apply("exp", t.apply("neg", t.apply("abs", x))))
    )


def mish(t: Tracer, x: Node) -> Node:
    return t.apply("mul", x, t.apply("tanh", softplus(t, x)))


def hard_sigmoid(t: Tracer, x: Node, slope: float = 1 / 6, offset: float = 0.5) -> Node:
    return clamp(t, t.apply("add", t.apply("mul", x, slope), offset), 0.0, 1.0)


def log_softmax(t: Tracer, x: Node, axis: int) -> Node:
    x = t.cast(x, "float")
    shifted = t.apply("sub", x, t.reduce("max", x, [axis]))
    return t.apply("sub", shifted, t.apply("log", t.reduce("sum", t.apply("exp", shifted), [axis])))


def log_sum_exp(t: Tracer, x: Node, axes: Sequence[int]) -> Node:
    top = t.reduce("max", x, axes)
    top = t.apply("where", t.apply("equal", t.apply("abs", top), math.inf), 0.0, top)
    return t.apply("add", t.apply("log", t.reduce("sum", t.apply("exp", t.apply("sub", x, top)), axes)), top)


def vector_norm(t: Tracer, x: Node, order: float, axes: Sequence[int]) -> Node:
    if math.isinf(order):
        return t.reduce("max" if order > 0 else "min", t.apply("abs", x), axes)
    return t.apply(
        "pow", t.reduce("sum", t.apply("pow", x if order == 2 else t.apply("abs", x), order), axes), 1 / order
    )


def kept(t: Tracer, reduced: Node, axes: Sequence[int], keep: bool) -> Node:
    """Drops the axes of a reduction, unless it is to `keep` them."""
    return reduced if keep else squeeze(t, reduced, axes or None)


def by_channel(t: Tracer, x: Node, norm_weight: Node | None, bias: Node | None) -> Node:
    shape = [-1] + [1] * (x.rank - 2)
    x = t.apply("mul", x, t.reshape(norm_weight, shape)) if norm_weight else x
    return t.apply("add", x, t.reshape(bias, shape)) if bias else x


def group_norm(t: Tracer, x: Node, groups: int, norm_weight: Node | None, bias: Node | None, epsilon: float) -> Node:
    normalised = norm(t, t.reshape(x, [x.shape[0], groups, -1]), -1, epsilon, None, None, centered=True)
    return by_channel(t, t.reshape(normalised, x.shape), norm_weight, bias)


def batch_norm(
    t: Tracer, x: Node, norm_weight: Node | None, bias: Node | None, mean: Node, variance: Node, epsilon: float
) -> Node:
    scale = t.apply("reciprocal", t.apply("sqrt", t.apply("add", variance, epsilon)))
    centered = by_channel(t, x, None, t.apply("neg", mean))
    return by_channel(t, centered, t.apply("mul", scale, norm_weight) if norm_weight else scale, bias)


def gelu(t: Tracer, x: Node, approximate: str) -> Node:
    if approximate == "tanh":
        cubic = t.apply("mul", x, t.apply("add", 1.0, t.apply("mul", 0.044715, t.apply("mul", x, x))))
        step = t.apply("tanh", t.apply("mul", cubic, math.sqrt(2 / math.pi)))
    else:
        step = t.apply("erf", t.apply("mul", x, math.sqrt(0.5)))
    return t.apply("mul", t.apply("mul", x, 0.5), t.apply("add", step, 1.0))


def statistics(t: Tracer, x: Node, first_axis: int, epsilon: float, centered: bool) -> tuple[Node | None, Node]:
    """Returns what a norm subtracts, and what it then multiplies by."""
    axes = range(axis_of(first_axis, x.rank), x.rank)
    mean = t.reduce("mean", x, axes) if centered else None
    x = t.apply("sub", x, mean) if mean else x
    squares = t.reduce("mean", t.apply("mul", x, x), axes)
    return mean, t.apply("reciprocal", t.apply("sqrt", t.apply("add", squares, epsilon)))


def norm(
    t: Tracer, x: Node, first_axis: int, epsilon: float, norm_weight: Node | None, bias: Node | None, centered: bool
) -> Node:
    mean, scale = statistics(t, x, first_axis, epsilon, centered)
    x = t.apply("mul", t.apply("sub", x, mean) if mean else x, scale)
    x = t.apply("mul", x, norm_weight) if norm_weight else x
    return t.apply("add", x, bias) if bias else x


def safe_softmax(t: Tracer, x: Node, axis: int) -> Node:
    """A row that is wholly masked gives zeros."""
    masked = t.apply("not", t.reduce("any", negated(t, "equal", x, -math.inf), [axis]))
    return t.apply("where", masked, 0.0, t.along("softmax", x, axis))


def band(t: Tracer, queries: int, keys: int, offset: Value = 0, before: int = -1, after: int = 0) -> Node:
    """Marks the keys within reach of each query, which is at `offset` plus its index. -1 means any distance."""
    position, key = t.apply("add", t.literal(np.arange(queries)[:, None]), offset), t.literal(np.arange(keys))
    sides = [t.apply("less_equal", key, t.apply("add", position, after))] if after >= 0 else []
    sides += [t.apply("less_equal", t.apply("sub", position, before), key)] if before >= 0 else []
    return sides[0] if len(sides) == 1 else t.apply("and", *sides)


def attention(
    t: Tracer, query: Node, key: Node, value: Node, masks: Sequence[Node], scale: float | None, cap: float = 0
) -> Node:
    """The operands have the shape [..., heads, positions, head dimension]."""
    key, value = (
        repeat_each(t, x, query.shape[-3] // x.shape[-3], -3)
        if min(query.rank, x.rank) > 2 and query.shape[-3] > x.shape[-3]
        else x
        for x in (key, value)
    )
    scores = t.apply("mul", t.matmul(query, swap_axes(t, key)), query.shape[-1] ** -0.5 if scale is None else scale)
    if cap:
        scores = t.apply("mul", t.apply("tanh", t.apply("div", scores, cap)), cap)
    for one in masks:
        scores = t.apply("add", scores, t.apply("where", one, 0.0, -math.inf) if one.kind == "bool" else one)
    return t.matmul(safe_softmax(t, scores, -1) if masks else t.along("softmax", scores, -1), value)
