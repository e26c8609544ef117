"""Spells the operands, the scores and the epilogue of a matmul or an attention."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from mpkc.frontend.general.anchors import ProductAnchor
from mpkc.frontend.patterns.expressions import At, ExprBuilder, broadcast_from
from mpkc.frontend.patterns.weights import is_one_matrix, matrix_of
from mpkc.frontend.trace.node import Node
from mpkc.ir import index
from mpkc.ir.expression import Expr, call, cast, literal, parts_of
from mpkc.ops.products import LANE, PRODUCT, Axes, piece_of

_FALSE = literal(False, "bool")


def spell_product(anchor: ProductAnchor, builder: ExprBuilder) -> dict[str, Any]:
    """Returns the fields of a Matmul or of a MaskedAttention."""
    product, first = anchor.product, anchor.scores[0] if anchor.scores else anchor.product
    left, right = first.inputs
    if not anchor.is_exact and not right.varies:
        right = builder.precision.before_rounding(right)
    # The batch folds into M if all its matrices share the right operand.
    shares_right = not anchor.scores and math.prod(right.shape[:-2]) == 1
    height = math.prod(first.shape[:-1]) if shares_right else first.shape[-2]
    width = product.shape[-1] if anchor.scores else 1
    axes = Axes.of(math.prod(first.shape[:-1]) // height, height, first.shape[-1], left.shape[-1], width)

    def rows_of(node: Node) -> At:
        return index.reshaped((axes.batch, axes.row), (axes.batch.extent, height), node.shape[:-1])

    def along(axis: Expr, element: Callable[[Expr], Expr]) -> Expr:
        if anchor.is_exact:
            return cast(element(axis), "float")
        place = index.total([(piece_of(axis), LANE.extent), (LANE, 1)])
        builder.feeds_tensor_cores = True
        value = cast(element(index.clamped(place, axis.extent)), "float")
        builder.feeds_tensor_cores = False
        return call("where", index.below(place, axis.extent), value, literal(0, "float"))

    def of(node: Node, *at: Expr) -> Expr:
        return builder.element(node, broadcast_from(at, node.shape), 1)

    def weight(k: Expr) -> Expr:
        matrix = replace(matrix_of(builder.t, right, True), kind="table" if anchor.is_exact else "rows")
        return builder.load(matrix, index.flat((axes.column, k), (matrix.rows, matrix.columns)))

    builder.give(anchor.skipped)
    fields: dict[str, Any] = {"axes": axes, "left": along(axes.depth, lambda k: of(left, *rows_of(first), k))}
    is_weight = is_one_matrix(builder.t, right)
    fields["right"] = along(
        axes.depth, weight if is_weight else lambda k: of(right, *rows_of(first)[:-1], k, axes.column)
    )
    scaled = PRODUCT if anchor.factor == 1 else call("mul", PRODUCT, literal(anchor.factor, "float"))
    builder.give({first: scaled})
    if anchor.softmax:
        values, scores = product.inputs[1], anchor.softmax.inputs[0]
        fields["value"] = along(axes.width, lambda k: of(values, *rows_of(product)[:-1], axes.column, k))
        score = of(scores, *index.reshaped((*rows_of(first), axes.column), first.shape, scores.shape))
        fields |= {"score": score, "hidden": _hidden(score), "guard": anchor.guard}
        builder.give({product: PRODUCT})

    at, shape = (*rows_of(product), axes.width if anchor.softmax else axes.column), product.shape
    for node in anchor.chain:
        if node.op == "transpose":
            at = index.reshaped(at, shape, node.inputs[0].shape)
            at, shape = tuple(at[axis] for axis in node.detail), node.shape
    end = anchor.chain[-1]
    return fields | {
        "result": builder.element(end, index.reshaped(at, shape, end.shape)),
        "place": index.flat(at, shape),
    }


def _hidden(score: Expr) -> Expr:
    """Returns a condition, from the mask alone, under which the score is minus infinity."""
    if PRODUCT not in parts_of([score]):
        if score.op == "literal":
            return literal(score.detail == -math.inf, "bool")
        return call("equal", score, literal(-math.inf, "float"))
    if score.op == "add":
        first, second = map(_hidden, score.args)
        return second if first is _FALSE else first if second is _FALSE else call("or", first, second)
    if score.op == "where" and PRODUCT not in parts_of(score.args[:1]):
        return call("where", score.args[0], *map(_hidden, score.args[1:]))
    return _FALSE
