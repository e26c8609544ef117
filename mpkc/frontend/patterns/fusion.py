"""Fuses a node and those before it into the expression of one generic task."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from mpkc.frontend.patterns.expressions import At, ExprBuilder, ExpressionTooLargeError, Source, free_in
from mpkc.frontend.trace.node import LAYOUT_OPS, REDUCTION_OPS, Node
from mpkc.ir import index
from mpkc.ir.expression import Expr, work_of

MAX_WORK = 1 << 35  # This bounds the operations of one task, or of the tasks of one operator.
SHORT = 4  # A reduction of so few terms is repeated wherever it is needed.
LONG_RUN = 256  # A warp takes this many elements of a large elementwise operator at a time.

T = TypeVar("T")


class Fused(NamedTuple):
    sources: list[Source]
    outer: Expr
    inner: Expr
    value: Expr
    place: Expr


def as_deep_as_fits(root: Node, attempt: Callable[[int], T]) -> T:
    """Calls `attempt` with ever smaller limits on the depth of fusion, until the expression fits in one task."""
    for depth in (48, 24, 12, 6, 3, 2, 1, 0):
        try:
            return attempt(depth)
        except ExpressionTooLargeError:
            continue
    raise root.refuse("it has too many operands for one task")


def fuse(
    root: Node,
    shape: Sequence[int],
    make_builder: Callable[[Callable[[Node, At], bool], int], ExprBuilder],
    spell: Callable[[ExprBuilder, At], tuple[Expr, Expr]],
) -> Fused:
    """`spell` gives the value and the place of the element at some coordinates of `shape`.

    `make_builder` is given a depth, and a test of whether fusing a node would repeat its reduction.
    """

    def attempt(depth: int) -> Fused:
        # The first reduction decides which axes the lanes of a task divide.
        axes = tuple(index.variable(f"axis{i}", size) for i, size in enumerate(shape))
        seen: list[frozenset[Expr]] = []

        def note(node: Node, at: At) -> bool:
            if _terms(node) > SHORT and node.op in REDUCTION_OPS:
                seen.append(free_in(at))
                return True
            return False

        probe = make_builder(note, depth)
        probe.is_probe = True
        spell(probe, axes)
        shared = [bool(seen) and axis not in seen[0] for axis in axes]
        outer, inner, at = _coordinates(shape, shared, bool(seen))

        def repeats(node: Node, at: At) -> bool:
            if node.op not in (*REDUCTION_OPS, "cumsum") or _terms(node) <= SHORT:
                return False
            return math.prod(variable.extent for variable in free_in(at) | {outer}) > node.size

        builder = make_builder(repeats, depth)
        value, place = spell(builder, at)
        if work_of([value], [outer]) > MAX_WORK:
            raise root.refuse("a generic task would take seconds for it")
        return Fused(builder.sources, outer, inner, value, place)

    return as_deep_as_fits(root, attempt)


def _terms(node: Node) -> int:
    if node.op in LAYOUT_OPS or not node.inputs:
        return 1
    return node.shape[node.detail] if node.op == "cumsum" and node.rank else node.inputs[0].size // max(node.size, 1)


def _coordinates(shape: Sequence[int], shared: Sequence[bool], reduces: bool) -> tuple[Expr, Expr, At]:
    size = math.prod(shape)
    run = LONG_RUN if not reduces and size % LONG_RUN == 0 and size >= LONG_RUN**2 else 1
    sizes = [[n for n, is_shared in zip(shape, shared, strict=True) if is_shared == wanted] for wanted in (False, True)]
    outer = index.loop_variable("outer", math.prod(sizes[0]) // run)
    inner = index.loop_variable("inner", math.prod(sizes[1]) * run)
    if run > 1:
        return outer, inner, index.unflat(index.total([(outer, run), (inner, 1)]), shape)
    parts = [list(index.unflat(variable, lengths)) for variable, lengths in zip((outer, inner), sizes, strict=True)]
    return outer, inner, tuple(parts[is_shared].pop(0) for is_shared in shared)
