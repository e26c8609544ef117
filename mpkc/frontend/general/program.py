"""Makes the Graph of a general program at one set of sizes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mpkc import _runtime
from mpkc.errors import UnsupportedError
from mpkc.frontend.general.lowering import GeneralLowering
from mpkc.frontend.trace.precision import Precision
from mpkc.frontend.trace.program import Program
from mpkc.frontend.trace.tracer import Tracer
from mpkc.ir.expression import make
from mpkc.ir.graph import Graph, Port
from mpkc.ir.operator import Operator
from mpkc.ir.values import Activation, PortRef
from mpkc.ops.generated import ExpressionOperator, Generated


def lower_general(
    program: Program, sizes: Mapping[str, int], dtype: str | None, elements: Sequence[str] | None = None
) -> Graph:
    """`elements` are the types of the caller's tensors, inputs first. Without them, any type of the right kind fits."""
    program.require_ports()
    t = Tracer()
    inputs = [t.input(spec.name, spec.shape_at(sizes), spec.kind) for spec in program.inputs]
    outputs = program.trace(t, inputs)
    precision = Precision(t, dtype)
    names = [*(spec.name for spec in program.inputs), *program.output_names]
    for name, change in t.changes.items():
        if name not in names:
            raise change.after.refuse(f"it changes the buffer '{name}'; pass that tensor as an input")

    ports, values = [], []
    for number, (name, node) in enumerate(zip(names, inputs + outputs, strict=True)):
        if node.rank > _runtime.MAX_RANK:
            raise UnsupportedError(f"'{name}' has {node.rank} dimensions, and may have {_runtime.MAX_RANK}")
        element = elements[number] if elements else node.kind
        ports.append(Port(name, number >= len(inputs), node.shape, element, name in t.changes))
        values.append(
            Activation(
                f"port{number}", node.size, 1, "model" if element == precision.dtype else element, PortRef(name, number)
            )
        )
    changes = [
        (change, Activation(f"{value.name}.changed", value.width, 1, value.element, value.port))
        for name, change in t.changes.items()
        for value in [values[names.index(name)]]
    ]
    given = dict(zip(inputs, values, strict=False))
    stored_outputs = list(zip(outputs, values[len(inputs) :], strict=True))
    operators = GeneralLowering(precision, given, stored_outputs, changes).operators()
    if not operators:
        raise UnsupportedError("the model computes nothing: all its outputs are empty")
    if any(isinstance(operator, ExpressionOperator) and operator.has_checks() for operator in operators):
        results = [value for value in values[len(inputs) :] if value.kind == "float"]
        operators = [_poisoned(operator) if operator.output in results else operator for operator in operators]
    return Graph(tuple(_in_order(operators)), tuple(ports), dtype=precision.dtype)


def _poisoned(operator: Any) -> Any:
    field = "value" if isinstance(operator, Generated) else "result"
    return replace(operator, **{field: make("poisoned", [getattr(operator, field)], None, "float")})


def _in_order(operators: Sequence[Operator]) -> list[Operator]:
    """Sorts the operators topologically, and drops those that no port depends on."""
    producers = {operator.output: operator for operator in operators}
    ordered: dict[Activation, Operator] = {}
    pending = [(operator.output, False) for operator in reversed(operators) if operator.output.port]
    while pending:
        value, is_ready = pending.pop()
        if is_ready:
            ordered[value] = producers[value]
        elif value in producers and value not in ordered:
            pending += [(value, True), *((operand, False) for operand in reversed(producers[value].inputs()))]
    return list(ordered.values())
