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
        if isinstance(operator, Norm) and (norm := _as_input_norm(operator)):
            if all(_only_multiplies(user, operator.output, norm) for user in users[operator.output]):
                fused[operator.output] = operator.input, norm
                continue
        elif isinstance(operator, Linear) and operator.input in fused:
            source, norm = fused[operator.input]
            operator = replace(operator, input=source, norm=norm)
        operators.append(operator)
    return graph.with_operators(operators)


def _as_input_norm(norm: Norm) -> InputNorm | None:
    scaled, bias = without_vector(norm.formula, "add")
    rest, gain = without_vector(scaled, "mul")
    return InputNorm.of(norm.output.width, norm.epsilon, norm.centered, gain, bias) if rest == PRODUCT else None


def _only_multiplies(user: Operator, value: Activation, norm: InputNorm) -> bool:
    if not isinstance(user, Linear) or user.norm or value in tensors_of(user.formula):
        return False
    return len(replace(user, norm=norm).operands()) <= _runtime.MAX_OPERANDS
