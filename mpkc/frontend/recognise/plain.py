"""Recognises a graph that treats each row of its floating-point inputs alone."""

import math
from collections.abc import Mapping
from functools import partial

from mpkc import _runtime
from mpkc.errors import UnsupportedError
from mpkc.frontend.program import Program
from mpkc.frontend.recognise.heads import Stretch
from mpkc.frontend.recognise.rows import RowFinder
from mpkc.frontend.tracer import Tracer
from mpkc.ir.graph import Graph, Port


def recognise_plain(program: Program, given: Mapping[str, int], exact: bool, is_only_way: bool) -> Graph:
    program.require_ports()
    if exact and not is_only_way:
        raise UnsupportedError("a general program is faster in fp32")
    sizes, recognise = dict(given), partial(_recognise, program, exact, is_only_way)
    for spec in program.inputs:
        for axis, size in enumerate(spec.shape):
            if isinstance(size, str) and axis == len(spec.shape) - 1 > 0 and size not in sizes:
                raise UnsupportedError(f"the width of '{spec.name}' is free")
            # With a single row, nothing would show whether rows are mixed.
            if isinstance(size, str) and (axis == 0 or size not in sizes):
                sizes[size] = 3
    graph, leading = recognise(sizes)
    # The artifact takes any number of rows, so they must not matter.
    free = {size for spec in program.inputs for size in spec.shape[:leading] if isinstance(size, str)}
    if free and recognise(sizes | {name: sizes[name] + 4 for name in free})[0] != graph:
        raise UnsupportedError(f"what the model does to a row depends on its free dimensions {sorted(free)}")
    return graph


def _recognise(program: Program, exact: bool, has_generic: bool, sizes: Mapping[str, int]) -> tuple[Graph, int]:
    """Also returns how many leading dimensions count rows."""
    t = Tracer()
    inputs = [t.input(spec.name, spec.shape_at(sizes), spec.kind) for spec in program.inputs]
    outputs = list(zip(program.output_names, program.trace(t, inputs), strict=True))
    for name, change in t.changes.items():
        raise change.after.refuse(f"it changes '{name}' in place")
    products = (node for node in t.nodes.values() if node.op == "matmul" and node.inputs[0].varies)
    rows = math.prod(next(products, inputs[0]).shape[:-1])
    if not rows:
        raise UnsupportedError("its input is empty")
    operators = RowFinder(t, Stretch(rows, 0, 1), inputs, exact, has_generic=has_generic).operators(outputs)

    tensors = [(node.detail, False, node.shape) for node in inputs] + [
        (name, True, node.shape) for name, node in outputs
    ]
    first = inputs[0].shape
    for leading in reversed(range(max(len(first), 1))):
        fits = (
            shape[:leading] == first[:leading] and len(shape) <= leading + _runtime.MAX_ROW_RANK
            for *_, shape in tensors
        )
        if math.prod(first[:leading]) == rows and all(fits):
            ports = tuple(Port(name, is_output, shape[leading:]) for name, is_output, shape in tensors)
            return Graph(tuple(operators), ports), leading
    shapes = ", ".join(f"{name} {list(shape)}" for name, _, shape in tensors)
    raise UnsupportedError(f"inputs and outputs must start with the same dimensions, which count rows: {shapes}")
