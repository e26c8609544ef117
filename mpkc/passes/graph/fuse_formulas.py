"""Folds elementwise work into the operator that computes its input: biases, activations, gates and residuals."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from mpkc import _runtime
from mpkc.ir.formula import Formula, Product, substitute, walk
from mpkc.ir.graph import Graph
from mpkc.ir.operator import FormulaOperator, Operator
from mpkc.ir.values import Activation
from mpkc.ops.elementwise import Elementwise
from mpkc.ops.linear import MAX_MATRICES, Linear
from mpkc.ops.norm import Norm

MAX_PARTS = 128  # Parts count with their repeats, which double with each use of a part.


def fuse_formulas(graph: Graph) -> Graph:
    # Going backwards, the users of a value have already merged where they can.
    kept: list[Operator] = []
    users: defaultdict[Activation, set[int]] = defaultdict(set)
    for operator in reversed(graph.operators):
        places = list(users[operator.output])
        # Two norms of one input are one node up to their weights. Each user computes that again.
        is_repeated = isinstance(operator, Norm) and all(isinstance(kept[place], Elementwise) for place in places)
        merged = [_merge(operator, kept[place]) for place in places] if len(places) == 1 or is_repeated else []
        if merged and all(merged):
            for place, fused_producer in zip(places, filter(None, merged), strict=True):
                kept[place] = fused_producer
        else:
            places = [len(kept)]
            kept.append(operator)
        for value in operator.inputs():
            users[value].update(places)
    return graph.with_operators(reversed(kept))


def obstacle(operator: Elementwise, graph_users: Mapping[Activation, list[Operator]], producers: list[Operator]) -> str:
    """Says why an elementwise operator has joined none of the operators that compute its inputs."""
    for producer in producers:
        if isinstance(producer, FormulaOperator) and len(graph_users[producer.output]) == 1:
            if not _merge(producer, operator):
                return f"with its {producer.kind} it would pass {_runtime.MAX_OPERANDS} operands or {MAX_PARTS} parts"
            return "it came about after formulas were fused"
    if any(isinstance(producer, FormulaOperator) for producer in producers):
        return "other operators read its inputs too"
    return "no operator that takes a formula computes its inputs"


def _merge(producer: Operator, user: Operator) -> Operator | None:
    if not isinstance(producer, FormulaOperator) or not isinstance(user, FormulaOperator):
        return None
    if producer.output in user.whole_inputs():
        return None

    def inlined(formula: Formula) -> Formula:
        return substitute(user.formula, {producer.output: formula})

    merged: FormulaOperator
    if isinstance(producer, Elementwise):
        merged = replace(user, formula=inlined(producer.formula))
    elif isinstance(user, Elementwise):
        merged = replace(producer, output=user.output, formula=inlined(producer.formula))
    elif isinstance(producer, Linear) and isinstance(user, Linear) and _can_share_tiles(producer, user):
        second = substitute(producer.formula, {Product(0): Product(1)})
        merged = replace(user, matrices=user.matrices + producer.matrices, formula=inlined(second))
    else:
        return None
    fits = len(merged.operands()) <= _runtime.MAX_OPERANDS and len(list(walk(merged.formula))) <= MAX_PARTS
    return merged if fits else None


def _can_share_tiles(a: Linear, b: Linear) -> bool:
    return (a.input, a.norm, a.borrows) == (b.input, b.norm, b.borrows) and len(a.matrices) + len(
        b.matrices
    ) <= MAX_MATRICES
