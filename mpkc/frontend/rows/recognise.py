"""Recognises a graph that treats each row of its floating-point inputs alone."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from mpkc import _runtime
from mpkc.errors import UnsupportedError
from mpkc.frontend.decoder.attention.heads import TraceShape
from mpkc.frontend.decoder.rows import RowFinder
from mpkc.frontend.patterns.expressions import require_indexable
from mpkc.frontend.rows.any_rows import doubt_about_rows, slices_beyond, unused_primes
from mpkc.frontend.trace.node import Node, before_layout, upstream
from mpkc.frontend.trace.precision import Precision
from mpkc.frontend.trace.program import Program
from mpkc.frontend.trace.tracer import Tracer
from mpkc.ir.conditions import Operation, Size, Term, sizes_in, substituted
from mpkc.ir.graph import Graph, Port

FIRST_SIZE = 3  # With a single row, nothing would show whether rows are mixed.


class _Rows(NamedTuple):
    graph: Graph

    t: Tracer


def recognise_plain(program: Program, given: Mapping[str, int], dtype: str | None, is_only_way: bool) -> Graph:
    program.require_ports()
    if dtype == "fp32" and not is_only_way:
        raise UnsupportedError("a general program is faster in fp32")
    sizes, recognise = dict(given), partial(_recognise, program, dtype, is_only_way)
    for spec in program.inputs:
        for axis, size in enumerate(spec.shape):
            if isinstance(size, str) and axis == len(spec.shape) - 1 > 0 and size not in sizes:
                raise UnsupportedError(f"the width of '{spec.name}' is free")
            if isinstance(size, str) and (axis == 0 or size not in sizes):
                sizes[size] = FIRST_SIZE
    first = recognise(sizes)
    # The inputs share their leading dimensions, whatever each calls them.
    leading_sizes = (
        (axis, size) for spec in program.inputs for axis, size in enumerate(spec.shape[: first.graph.leading_rank])
    )
    free_axes = {size: axis for axis, size in leading_sizes if isinstance(size, str)}
    if within_rows := sorted(sizes.keys() - given.keys() - free_axes.keys()):
        raise UnsupportedError(f"the size of a row depends on its free dimensions {within_rows}")

    # The compiled model takes any number of rows, so that number must not matter.
    primes = unused_primes(first.t)
    for _ in range(2 if free_axes else 0):
        prime_of_axis = {axis: next(primes) for axis in sorted(set(free_axes.values()))}
        other = recognise(sizes | {size: prime_of_axis[axis] for size, axis in free_axes.items()})
        doubt = doubt_about_rows(other.t, prime_of_axis.values())
        if doubt or other.graph != first.graph:
            reason = f"what the model does to a row depends on its free dimensions {sorted(free_axes)}"
            raise UnsupportedError(f"{reason}: {doubt}" if doubt else reason)
    return replace(first.graph, conditions=tuple(_conditions(program, sizes, first)))


def _conditions(program: Program, sizes: Mapping[str, int], rows: _Rows) -> Iterator[Term]:
    """Yields the conditions on a run's leading dimensions. The caller has checked those on other sizes."""
    shapes, first = {spec.name: spec.shape_at(sizes) for spec in program.inputs}, program.inputs[0]

    def shared(size: Size) -> Term:
        return (
            Size(first.name, size.axis) if size.axis < rows.graph.leading_rank else float(shapes[size.input][size.axis])
        )

    for condition in dict.fromkeys(substituted(condition, shared) for condition in program.conditions):
        is_trivial = isinstance(condition, Operation) and condition == Operation("eq", condition.operands[:1] * 2)
        if any(sizes_in(condition)) and not is_trivial:
            yield condition
    for axis, size in enumerate(first.shape[: rows.graph.leading_rank]):
        # A fixed size is widened to any, unless the graph shows that the model would do something else at a larger one.
        if isinstance(size, int) and slices_beyond(rows.t, size):
            yield Operation("le", (Size(first.name, axis), float(size)))


def _is_exact_in_float32(integer: Node) -> bool:
    """The outputs of a graph of rows are floats, which can hold an index, a count, or an integer that was a float."""
    source = before_layout(integer)
    if source.op == "sum":
        terms = before_layout(source.inputs[0])
        return terms.op == "cast" and terms.inputs[0].kind == "bool"
    return _is_exact_in_float32(source.inputs[0]) if source.op == "wrap_int32" else source.op in ("argmax", "cast")


def _recognise(program: Program, dtype: str | None, has_generic: bool, sizes: Mapping[str, int]) -> _Rows:
    t = Tracer()
    inputs = [t.input(spec.name, spec.shape_at(sizes), spec.kind) for spec in program.inputs]
    outputs = list(zip(program.output_names, program.trace(t, inputs), strict=True))
    for name, change in t.changes.items():
        raise change.after.refuse(f"it changes '{name}' in place")
    for node in upstream(node for _, node in outputs):
        if node.varies:
            require_indexable(node)
    for name, node in outputs:
        if node.kind == "int" and not _is_exact_in_float32(node):
            raise UnsupportedError(f"its output '{name}' is an integer that float32 may not hold")
    products = (node for node in t.nodes.values() if node.op == "matmul" and node.inputs[0].varies)
    rows = math.prod(next(products, inputs[0]).shape[:-1])
    if not rows:
        raise UnsupportedError("its input is empty")
    precision = Precision(t, dtype)
    operators = RowFinder(precision, TraceShape(rows, 0, 1), inputs, has_generic=has_generic).operators(outputs)

    tensors = [(node.detail, False, node.shape) for node in inputs]
    tensors += [(name, True, node.shape) for name, node in outputs]
    first = inputs[0].shape
    for leading in reversed(range(max(len(first), 1))):
        fits = (
            shape[:leading] == first[:leading] and len(shape) <= leading + _runtime.MAX_ROW_RANK
            for *_, shape in tensors
        )
        if math.prod(first[:leading]) == rows and all(fits):
            ports = tuple(Port(name, is_output, shape[leading:]) for name, is_output, shape in tensors)
            return _Rows(Graph(tuple(operators), ports, dtype=precision.dtype, leading_rank=leading), t)
    shapes = ", ".join(f"{name} {list(shape)}" for name, _, shape in tensors)
    raise UnsupportedError(f"inputs and outputs must start with the same dimensions, which count rows: {shapes}")
