"""Lets linears recompute the norm of their input, which saves a sync between SMs."""

from dataclasses import replace

from mpkc import _runtime
from mpkc.ir.formula import PRODUCT, Call, Formula, Product, substitute, tensors_of, without_vector
from mpkc.ir.graph import Graph
from mpkc.ir.operator import Operator
from mpkc.ir.values import Activation
from mpkc.ops.linear import Linear
from mpkc.ops.norm import InputNorm, Norm


def fuse_norms(graph: Graph) -> Graph:
    graph = _with_factors_behind_matmuls(graph)
    users = graph.users()
    fused: dict[Activation, tuple[Activation, InputNorm]] = {}
    operators: list[Operator] = []
    for operator in graph.operators:
        if isinstance(operator, Norm) and not obstacle(operator, users[operator.output], graph):
            norm = _as_input_norm(operator, graph.dtype)
            assert norm
            fused[operator.output] = operator.input, norm
            continue
        if isinstance(operator, Linear) and operator.input in fused:
            source, norm = fused[operator.input]
            operator = replace(operator, input=source, norm=norm)
        operators.append(operator)
    return graph.with_operators(operators)


def _with_factors_behind_matmuls(graph: Graph) -> Graph:
    """If a norm ends with a constant factor, the one linear that reads it applies that to its products instead."""
    users, changed = graph.users(), dict[Activation, Operator]()
    for norm in graph.operators:
        if not (isinstance(norm, Norm) and isinstance(norm.formula, Call) and norm.formula.function == "mul"):
            continue
        rest, factor = sorted(norm.formula.arguments, key=lambda argument: isinstance(argument, float))
        bare, (linear, *others) = replace(norm, formula=rest), users[norm.output]
        if isinstance(factor, float) and type(linear) is Linear and not others and not obstacle(bare, [linear], graph):
            scaled: dict[Formula, Formula] = {
                Product(i): Call("mul", (Product(i), factor)) for i in range(len(linear.matrices))
            }
            changed |= {norm.output: bare, linear.output: replace(linear, formula=substitute(linear.formula, scaled))}
    return graph.with_operators(changed.get(operator.output, operator) for operator in graph.operators)


def _as_input_norm(norm: Norm, dtype: str) -> InputNorm | None:
    def before_rounding(formula: Formula) -> Formula:
        """The linear rounds the normalised input itself."""
        is_rounding = isinstance(formula, Call) and formula.function == f"round_{dtype}"
        return formula.arguments[0] if isinstance(formula, Call) and is_rounding else formula

    scaled, bias = without_vector(before_rounding(norm.formula), "add")
    rest, weight = without_vector(before_rounding(scaled), "mul")
    rest = before_rounding(rest)
    return InputNorm.of(norm.output.width, norm.epsilon, norm.centered, weight, bias) if rest == PRODUCT else None


def obstacle(norm: Norm, users: list[Operator], graph: Graph) -> str | None:
    """Says why the norm's users can't compute it themselves."""
    if norm.input.element == "fp32" and not graph.is_decoder:
        return "its input is float32, and a linear reads 16 bits"
    if not (input_norm := _as_input_norm(norm, graph.dtype)):
        return "it does more than an RMSNorm with a weight or a LayerNorm does"
    for user in users:
        if not isinstance(user, Linear):
            return f"'{user.kind}' reads it, and only linears compute a norm of their input"
        if user.norm or norm.output in tensors_of(user.formula):
            return "a linear needs its values for more than its product"
        if len(replace(user, norm=input_norm).operands()) > _runtime.MAX_OPERANDS:
            return f"a linear would have more than {_runtime.MAX_OPERANDS} operands"
    return None
