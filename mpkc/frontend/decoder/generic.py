"""Makes a generic task for a piece of a model that no operator covers, so long as it treats each row alone."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mpkc.frontend.decoder.attention.finder import is_attention
from mpkc.frontend.decoder.attention.heads import Columns, TraceShape
from mpkc.frontend.patterns.expressions import At, ExprBuilder
from mpkc.frontend.patterns.fusion import Fused, fuse
from mpkc.frontend.trace.node import LAYOUT_OPS, Depends, Node, upstream
from mpkc.frontend.trace.precision import Precision
from mpkc.ir import index
from mpkc.ir.expression import Expr, has_checks, work_of
from mpkc.ir.values import Activation

MAX_ROW_WORK = 1 << 25


class ByPosition(NamedTuple):
    """Supplies a generic task with the constants that differ between positions, numbered in the order of use."""

    is_known: Callable[[int], bool]  # It tells whether an earlier trace has shown the constant to differ.
    table: Callable[[int, Node], Activation]  # It looks up a constant that has a row for each token.


def fuse_row(
    precision: Precision,
    root: Node,
    columns: Columns,
    trace_shape: TraceShape,
    is_value: Callable[[Node], bool],
    by_position: ByPosition,
) -> tuple[Fused, dict[Node, Activation]]:
    """The task reads the nodes that `is_value` accepts, attention outputs, and the nodes in the returned dictionary."""
    t = precision.t
    row, width = index.variable("row", trace_shape.rows), root.size // trace_shape.rows
    suffixes = (root.shape[axis:] for axis in range(root.rank))
    shape = (
        (len(columns),) if columns else next((suffix for suffix in suffixes if math.prod(suffix) == width), (width,))
    )
    constants: dict[Node, int] = {}
    views: dict[Node, int] = {}

    class RowExprBuilder(ExprBuilder):
        def load_node(self, node: Node, at: At) -> Expr:
            if node.op == "matmul" and is_attention(node) and node.shape[-2] == trace_shape.new:
                grid = (
                    trace_shape.batch,
                    node.size // trace_shape.rows // node.shape[-1],
                    trace_shape.new,
                    node.shape[-1],
                )
                batch, head, token, dim = index.reshaped(at, node.shape, grid)
                with t.like(node):
                    node, at = t.transpose(t.reshape(node, grid), [0, 2, 1, 3]), (batch, token, head, dim)
            within = index.total([(index.flat(at, node.shape), 1), (row, -(node.size // trace_shape.rows))])
            if (node.size % trace_shape.rows or row in within.free) and not self.is_probe:
                raise root.refuse("it mixes rows, or tokens outside an attention")
            return self.load(node, within)

        def constant(self, node: Node, at: At) -> Expr:
            # With one token, nothing shows whether a constant depends on the position.
            number = constants.setdefault(node, len(constants))
            if node.depends is Depends.NOTHING and not by_position.is_known(number):
                sources, value = list(self.sources), super().constant(node, at)
                if row not in value.free:
                    return value
                self.sources = sources
            row_axes = [axis for axis in range(node.rank) if row in at[axis].free]
            rest = [axis for axis in range(node.rank) if axis not in row_axes]
            (count, place), (size, column) = (
                (
                    math.prod(node.shape[i] for i in axes),
                    index.flat([at[i] for i in axes], [node.shape[i] for i in axes]),
                )
                for axes in (row_axes, rest)
            )
            if place is not index.remainder(row, count) or trace_shape.rows % count:
                raise root.refuse("its constant operand follows neither the columns nor the positions")
            with t.like(node):
                table = t.reshape(t.transpose(t.cast(node, "float"), row_axes + rest), (count, size))
                view = t.broadcast(table, (trace_shape.rows // count, count, size))
            views[view] = number
            return self.load(view, column)

    def make_builder(repeats: Callable[[Node, At], bool], depth: int) -> ExprBuilder:
        def is_source(node: Node, at: At, distance: int) -> bool:
            # There is no buffer for a reduction's result, so it is repeated if it must be.
            is_cut = node.op not in LAYOUT_OPS and (distance > depth or (builder.is_probe and repeats(node, at)))
            return (is_value(node) and (node is not root or bool(columns))) or is_cut

        builder = RowExprBuilder(precision, is_source)
        return builder

    def spell(builder: ExprBuilder, at: At) -> tuple[Expr, Expr]:
        place = column = index.flat(at, shape)
        column = index.within(builder.table(np.array(columns), at), width) if columns else column
        return builder.element(root, index.unflat(index.total([(row, width), (column, 1)]), root.shape)), place

    fused = fuse(root, shape, make_builder, spell)
    if row in fused.value.free:
        raise root.refuse("it mixes rows, or differs from row to row")
    if has_checks([fused.value]) or any(source.kind == "int" for source in fused.sources if isinstance(source, Node)):
        raise root.refuse(
            "it computes with integers that depend on the input, as a multimodal model does to replace image tokens; "
            "token ids may only index one embedding"
            if any(source.op == "input" and source.kind == "int" for source in upstream([root]))
            else "it computes with integers that depend on the input"
        )
    if work_of([fused.value], [fused.outer]) > MAX_ROW_WORK:
        raise root.refuse("a generic task would take too long for each row")
    return fused, {view: by_position.table(number, view) for view, number in views.items() if view in fused.sources}
