"""Lowers einsum to transposes and matmuls."""

import math
from collections.abc import Sequence

import numpy as np

from mpkc.frontend.trace.node import Node
from mpkc.frontend.trace.tracer import Tracer

_ELLIPSIS = "0123456789"


def einsum(t: Tracer, equation: str, operands: Sequence[Node]) -> Node:
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    hidden = [x.rank - len(term) + 3 if "..." in term else 0 for term, x in zip(terms, operands, strict=True)]
    terms = [term.replace("...", _ELLIPSIS[10 - count :]) for term, count in zip(terms, hidden, strict=True)]
    if any(len(set(term)) != len(term) or len(term) != x.rank for term, x in zip(terms, operands, strict=True)):
        raise ValueError("each axis of an operand must have a letter of its own")
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    result = result.replace("...", _ELLIPSIS[10 - max(hidden) :])
    x, letters = operands[0], terms[0]
    for i in range(1, len(terms)):
        x, letters = _contract(t, x, letters, operands[i], terms[i], result + "".join(terms[i + 1 :]))
    return _arranged(t, x, letters, result)


def _arranged(t: Tracer, x: Node, letters: str, wanted: str) -> Node:
    """Sums over the axes that aren't wanted."""
    summed = [axis for axis, letter in enumerate(letters) if letter not in wanted]
    rest = [letter for letter in letters if letter in wanted]
    return t.transpose(t.reduce("sum", x, summed, keep=False) if summed else x, map(rest.index, wanted))


def _contract(t: Tracer, a: Node, of_a: str, b: Node, of_b: str, needed: str) -> tuple[Node, str]:
    batch = "".join(letter for letter in of_a if letter in of_b and letter in needed)
    inner = "".join(letter for letter in of_a if letter in of_b and letter not in needed)
    rows, columns = ("".join(c for c in labels if c in needed and c not in batch) for labels in (of_a, of_b))
    a, b = _arranged(t, a, of_a, batch + rows + inner), _arranged(t, b, of_b, batch + inner + columns)
    first, heights, widths = len(batch), a.shape[len(batch) : len(batch + rows)], b.shape[len(batch + inner) :]
    summed = np.broadcast_shapes(a.shape[len(batch + rows) :], b.shape[first : len(batch + inner)])
    a, b = t.broadcast(a, (*a.shape[:first], *heights, *summed)), t.broadcast(b, (*b.shape[:first], *summed, *widths))
    depth = math.prod(summed)
    a = t.reshape(a, (*a.shape[:first], math.prod(heights), depth))
    b = t.reshape(b, (*b.shape[:first], depth, math.prod(widths)))
    product = t.matmul(a, b) if inner else t.apply("mul", a, b)
    return t.reshape(product, (*product.shape[:first], *heights, *widths)), batch + rows + columns
