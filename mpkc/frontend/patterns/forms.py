"""Matches the few computations that are recognised by their form."""

import math
from typing import Any, NamedTuple

from mpkc.frontend.trace.node import Node
from mpkc.frontend.trace.tracer import Tracer

_COMMUTATIVE = {"add", "mul", "equal"}


def match(pattern: Any, node: Node, bound: dict[str, Node] | None = None) -> dict[str, Node] | None:
    """A pattern is (op, patterns of its inputs...), or a name that binds one node."""
    bound = dict(bound or {})
    if isinstance(pattern, str):
        return bound if bound.setdefault(pattern, node) is node else None
    op, *parts = pattern
    if node.op != op or len(node.inputs) != len(parts):
        return None
    for inputs in (node.inputs, node.inputs[::-1])[: 1 + (op in _COMMUTATIVE)]:
        found: dict[str, Node] | None = bound
        for part, value in zip(parts, inputs, strict=True):
            found = None if found is None else match(part, value, found)
        if found is not None:
            return found
    return None


class NormOf(NamedTuple):
    """Describes a norm over the last axis, without a weight or a bias."""

    input: Node
    epsilon: float
    centered: bool


def find_norm(t: Tracer, node: Node) -> NormOf | None:
    found = match(("mul", "x", ("reciprocal", ("sqrt", "sum"))), node) or match(("div", "x", ("sqrt", "sum")), node)
    if not found:
        return None
    x, mean, epsilon = found["x"], found["sum"], 0.0
    if mean.op == "add":
        mean, other = sorted(mean.inputs, key=lambda value: not value.varies)
        if (scalar := t.scalar(other)) is None:
            return None
        epsilon = scalar
    last = (x.rank - 1,)
    if not match(("mean", ("mul", "x", "x")), mean, {"x": x}) or mean.detail != last or node.shape != x.shape:
        return None
    centered = match(("sub", "y", ("mean", "y")), x)
    if centered and x.inputs[1].detail == last:
        return NormOf(centered["y"], epsilon, True)
    return NormOf(x, epsilon, False)


def without_guard(t: Tracer, node: Node) -> Node:
    """Exporters zero the softmax of a row that is wholly masked. A causal mask has no such row."""
    found = match(("where", "condition", "zero", "softmax"), node)
    if not found or found["softmax"].op != "softmax" or t.scalar(found["zero"]) != 0:
        return node
    condition, softmax = found["condition"], found["softmax"]
    if match(("not", ("equal", "softmax", "softmax")), condition, found):
        return softmax
    masked = match(("not", ("any", ("not", ("equal", "scores", "minimum")))), condition, {"scores": softmax.inputs[0]})
    along_row = masked and condition.inputs[0].detail == (softmax.detail,)
    return softmax if masked and along_row and t.scalar(masked["minimum"]) == -math.inf else node
