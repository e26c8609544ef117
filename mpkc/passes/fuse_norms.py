"""Lets linears recompute the RMSNorm of their input, which saves a hand-over between SMs."""

from dataclasses import replace

import numpy as np

from mpkc.ir.formula import PRODUCT, tensors_of, vector_applied
from mpkc.ir.graph import Graph
from mpkc.ir.operator import Operator
from mpkc.ir.values import Activation, Constant, Weight
from mpkc.ops.linear import Linear
from mpkc.ops.norm import Norm, RmsNorm


def fuse_norms(graph: Graph) -> Graph:
    users = graph.users()
    fused: dict[Activation, tuple[Activation, RmsNorm]] = {}
    operators: list[Operator] = []
    for operator in graph.operators:
        if isinstance(operator, Norm) and (norm := _as_rms_norm(operator)):
            if all(_only_multiplies(user, operator.output) for user in users[operator.output]):
                fused[operator.output] = operator.input, norm
                continue
        elif isinstance(operator, Linear) and operator.input in fused:
            source, norm = fused[operator.input]
            operator = replace(operator, input=source, norm=norm)
        operators.append(operator)
    return graph.with_operators(operators)


def _as_rms_norm(norm: Norm) -> RmsNorm | None:
    gain = vector_applied(norm.formula, "mul")
    if norm.formula == PRODUCT:
        gain = Constant.of("vector", Weight.derive("ones", np.ones(norm.output.width)))
    return RmsNorm(gain, norm.epsilon) if gain and not norm.centered else None


def _only_multiplies(user: Operator, value: Activation) -> bool:
    return isinstance(user, Linear) and user.norm is None and value not in tensors_of(user.formula)
