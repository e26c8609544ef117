"""Lowers sorting, counting and grouping to primitives. MoE routers are made of these."""

import numpy as np

from mpkc.frontend.lowering import composites, indexing
from mpkc.frontend.trace.node import Node
from mpkc.frontend.trace.tracer import Tracer, axis_of

MAX_COMPARISONS = 1 << 28


def top_k(t: Tracer, x: Node, count: int, axis: int, largest: bool) -> list[Node]:
    """Returns the values and their indices, in order. Ties keep their order, and NaN is the largest."""
    if not x.rank:
        return [x, t.literal(0)]
    if not 0 <= count <= x.shape[axis]:
        raise ValueError(f"it takes {count} of {x.shape[axis]} elements")
    if not x.varies:
        places = t.slice(t.order(x, axis, largest), axis, 0, count)
    elif t.chooser and largest and count and axis_of(axis, x.rank) == x.rank - 1:
        places = t.choice(x, count)
    else:
        places = composites.swap_axes(
            t, _by_counting(t, composites.swap_axes(t, x, axis, -1), count, largest), axis, -1
        )
    return [t.index(x, indexing.along_axis(t, places, axis)), places]


def sort(t: Tracer, x: Node, axis: int, descending: bool) -> list[Node]:
    return top_k(t, x, x.shape[axis] if x.rank else 1, axis, descending)


def _by_counting(t: Tracer, x: Node, count: int, largest: bool) -> Node:
    """An element's rank is the number of those that come before it."""
    length = x.shape[-1]
    if x.size * length > MAX_COMPARISONS:
        raise ValueError(f"a generic task compares all pairs, and {list(x.shape)} has too many")
    element, other, places = (
        composites.unsqueeze(t, x, [-1]),
        composites.unsqueeze(t, x, [-2]),
        t.literal(np.arange(length)),
    )

    def below(a: Node, b: Node) -> Node:
        only_nan = t.apply("and", t.apply("equal", a, a), composites.is_nan(t, b))
        return t.apply("or", t.apply("less", a, b), only_nan) if x.kind == "float" else t.apply("less", a, b)

    wins, loses = (below(element, other), below(other, element))[:: 1 if largest else -1]
    is_earlier = t.apply("less", places, t.reshape(places, [-1, 1]))
    ranks = t.reduce("sum", t.apply("or", wins, t.apply("and", is_earlier, t.apply("not", loses))), [-1], keep=False)
    has_rank = t.apply("equal", composites.unsqueeze(t, ranks, [-2]), t.literal(np.arange(count)[:, None]))
    return t.reduce("argmax", has_rank, [-1], keep=False)


def histogram(t: Tracer, x: Node, bins: int = 100, min: float = 0, max: float = 0) -> Node:
    if not min < max:
        raise ValueError("its range must be given")
    flat = t.reshape(x, [-1])
    inside = t.apply("and", t.apply("less_equal", min, flat), t.apply("less_equal", flat, max))
    scaled = t.apply("div", t.apply("mul", t.apply("sub", t.apply("where", inside, flat, min), min), bins), max - min)
    places = t.apply("minimum", t.cast(scaled, "int"), bins - 1)
    return t.cast(t.put(t.literal(np.zeros(bins, int)), places, inside, 0, adds=True), x.kind)


def bin_counts(t: Tracer, x: Node, weights: Node | None = None, minlength: int = 0) -> Node:
    length = max(int(t.compact(x).max(initial=-1)) + 1, minlength)
    return t.put(t.literal(np.zeros(length, float if weights else int)), x, weights or t.literal(1), 0, adds=True)


def grouped_matmul(
    t: Tracer, x: Node, weights: Node, offs: Node | None = None, bias: None = None, out_dtype: object = None
) -> Node:
    """The rows up to each offset are multiplied by the next matrix. The result of those past the last is undefined."""
    if bias or not offs or (x.rank, weights.rank) != (2, 3):
        raise ValueError("it must take rows, a stack of matrices and offsets, and no bias")
    rows = x.shape[0]
    ends = t.put(t.literal(np.zeros(rows + 1, int)), t.slice(offs, 0, 0, -1), t.literal(1), 0, adds=True)
    matrices = t.take(weights, t.slice(t.along("cumsum", ends, 0), 0, 0, rows), 0)
    return t.reshape(t.matmul(composites.unsqueeze(t, x, [1]), matrices), (rows, weights.shape[2]))
