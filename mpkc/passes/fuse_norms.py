"""Lets linears recompute the norm of their input, which saves a hand-over between SMs."""

from dataclasses import replace

from mpkc import _runtime
from mpkc.ir.formula import PRODUCT, tensors_of, without_vector
from mpkc.ir.graph import Graph
from mpkc.ir.operator import Operator
from mpkc.ir.values import Activation
from mpkc.ops.linear import Linear
from mpkc.ops.norm import InputNorm, Norm


def fuse_norms(graph: Graph) -> Graph:
    users = graph.users()
    fused: dict[Activation, tuple[Activation, InputNorm]] = {}
    operators: list[Operator] = []
    for operator in graph.operators:
        if isinstance(operator, Norm) and not obstacle(operator, users[operator.output]):
            norm = _as_input_norm(operator)
            assert norm
            fused[operator.output] = operator.input, norm
            continue
        if isinstance(operator, Linear) and operator.input in fused:
            source, norm = fused[operator.input]
            operator = replace(operator, input=source, norm=norm)
        operators.append(operator)
    return graph.with_operators(operators)


def _as_input_norm(norm: Norm) -> InputNorm | None:
    scaled, bias = without_vector(norm.formula, "add")
    rest, gain = without_vector(scaled, "mul")
    return InputNorm.of(norm.output.width, norm.epsilon, norm.centered, gain, bias) if rest == PRODUCT else None


def obstacle(norm: Norm, users: list[Operator]) -> str | None:
    """Why its users can't compute it themselves."""
    if not (own := _as_input_norm(norm)):
        return "it does more than an RMSNorm with a gain or a LayerNorm does"
    for user in users:
        if not isinstance(user, Linear):
            return f"'{user.kind}' reads it, and only linears compute a norm of their input"
        if user.norm or norm.output in tensors_of(user.formula):
            return "a linear needs its values for more than its product"
        if len(replace(user, norm=own).operands()) > _runtime.MAX_OPERANDS:
            return f"a linear would have more than {_runtime.MAX_OPERANDS} operands"
    return None
