"""Proves that a graph treats its rows alike however many there are, where a trace shows only one count.

The trace gives each free leading dimension a prime that divides no other number in the model. A size or an integer is
then a multiple of that prime exactly if it follows from the dimension. The proof holds if such numbers are only
multiplied, divided without a remainder and used as shapes. Every size is then a product of the free dimensions, and
nothing in the graph can change at a threshold.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import count
from typing import Any, TypeAlias

import numpy as np

from mpkc.frontend.trace.node import LAYOUT_OPS, REDUCTION_OPS, Depends, Node, before_layout
from mpkc.frontend.trace.tracer import TracedStep, Tracer
from mpkc.ir.functions import FUNCTIONS

IsFree: TypeAlias = Callable[[int], bool]

MAX_SHAPE_ELEMENTS = 64  # A longer integer constant is data, and not a shape.

# These are the names of ATen's operators and of ONNX's.
_MOVE_SIZES = {"view", "reshape", "_unsafe_view", "unflatten", "expand", "broadcast_to", "repeat", "slice"}
_MOVE_SIZES |= {"narrow", "mul", "abs"}
_MOVE_SIZES |= {"full", "zeros", "ones", "empty", "new_full", "new_zeros", "new_ones", "new_empty", "sym_int"}
_MOVE_SIZES |= {"native_group_norm", "Reshape", "Expand", "Tile", "ConstantOfShape", "Slice", "Split", "Gather"}
_MOVE_SIZES |= {"Concat", "Squeeze", "Unsqueeze", "Identity", "Cast", "CastLike", "Where", "Mul", "ReduceProd", "Abs"}
_MOVE_SIZES |= {"Shape", "Size"}
_DIVISIONS = {"floordiv", "Div"}
_EQUALITIES = {"eq", "ne", "Equal"}
_MAXIMA = {"sym_max", "Max"}
_RANGES = {"arange", "Range"}


def unused_primes(t: Tracer) -> Iterator[int]:
    """Yields primes that divide no size and no integer argument of this trace."""
    numbers = {size for node in t.nodes.values() for size in node.shape}
    numbers |= {number for step in t.steps for argument in step.arguments for number in _integers(t, argument)}
    numbers |= {bound for step in t.steps for piece in step.slices for bound in piece.bounds}
    for candidate in count(5):
        is_prime = all(candidate % divisor for divisor in range(2, math.isqrt(candidate) + 1))
        if is_prime and all(number % candidate for number in numbers if number):
            yield candidate


def doubt_about_rows(t: Tracer, primes: Collection[int]) -> str | None:
    """Returns why the trace at these sizes may not stand for all others, or None if it does."""

    def is_free(number: int) -> bool:
        return number != 0 and any(number % prime == 0 for prime in primes)

    squeeze = None
    for step in t.steps:
        if any(_is_partial(piece.size, piece.bounds, is_free) for piece in step.slices):
            return f"{step.origin} takes a slice whose extent depends on them"
        if not _only_shapes_follow(t, step, is_free) or any(_counts_rows(node, is_free) for node in step.nodes):
            return f"{step.origin} computes with them"
        if squeeze and any(node.op not in (*FUNCTIONS, "cast", "literal") for node in step.nodes):
            return f"{squeeze.origin} drops one of them where its size is 1"
        squeeze = step if any(map(is_free, step.unsqueezed_sizes)) else squeeze
    return None


def slices_beyond(t: Tracer, size: int) -> bool:
    """Tells whether a slice keeps all of an axis of this size only because the axis is short."""
    return any(piece.size == size and piece.is_clamped for step in t.steps for piece in step.slices)


def _is_partial(size: int, bounds: Sequence[int], is_free: IsFree) -> bool:
    return any(abs(bound) != size if is_free(size) else is_free(bound) for bound in bounds)


def _integers(t: Tracer, argument: Any) -> list[int]:
    if isinstance(argument, list | tuple):
        return [number for item in argument for number in _integers(t, item)]
    if isinstance(argument, Node) and argument.kind == "int" and argument.depends is Depends.NOTHING:
        is_short = before_layout(argument).size <= MAX_SHAPE_ELEMENTS
        return [int(number) for number in t.compact(argument).flat] if is_short else []
    return [argument] if type(argument) is int else []


def _only_shapes_follow(t: Tracer, step: TracedStep, is_free: IsFree) -> bool:
    operands = [_integers(t, argument) for argument in step.arguments]
    if not any(is_free(number) for numbers in operands for number in numbers):
        return True
    name = step.name
    if name == "Gather" and any(map(is_free, operands[1])):
        return False
    if name in _MOVE_SIZES:
        # As a float, the size could no longer be followed.
        floats = (node for node in step.nodes if node.kind == "float" and node.op in ("literal", "cast"))
        values = (value for node in floats if not node.varies for value in t.compact(node).flat)
        return not any(float(value).is_integer() and is_free(int(value)) for value in values)
    if name in _RANGES:
        return any(node.op == "literal" and node.rank == 1 and is_free(node.size) for node in step.nodes)
    if len(operands) != 2 or not all(operands):
        return False
    pairs = [(int(a), int(b)) for a, b in np.broadcast(*operands) if is_free(int(a)) or is_free(int(b))]
    if name in _DIVISIONS:
        return all(b and a % b == 0 for a, b in pairs)
    if name in _EQUALITIES:
        return all(a == b or min(a, b) <= 0 < max(a, b) for a, b in pairs)
    return name in _MAXIMA and all(a == b or min(a, b) <= 1 < max(a, b) for a, b in pairs)


def _counts_rows(node: Node, is_free: IsFree) -> bool:
    """Tells whether a constant can reveal a row's index or the row count. Other nodes are checked elsewhere."""
    if node.op in LAYOUT_OPS or not node.inputs:
        return False
    sources = map(before_layout, node.inputs)
    if any(source.op == "literal" and any(map(is_free, source.shape)) for source in sources):
        # A gather along a row pairs each of its indices with the row's own number.
        return not (node.op == "index" and node.varies)
    return not node.varies and any(map(is_free, _sizes_worked_along(node)))


def _sizes_worked_along(node: Node) -> Iterable[int]:
    shape = node.inputs[0].shape
    if node.op in REDUCTION_OPS:
        return (shape[axis] for axis in node.detail)
    if node.op in ("cumsum", "softmax", "concat", "take", "put", "add_at"):
        return shape[node.detail : node.detail + 1]
    return () if node.op in (*FUNCTIONS, "cast") else shape[-1:] if node.op == "matmul" else shape
