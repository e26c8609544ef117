"""For --dtype fp32, spells operators over rows as generic ones. The fast tasks hold 16-bit elements alone."""

from collections.abc import Iterator
from dataclasses import replace

from mpkc.ir import index
from mpkc.ir.expression import Expr, call, cast, load, make
from mpkc.ir.formula import PRODUCT, Product, substitute
from mpkc.ir.graph import Graph
from mpkc.ir.operator import Operator
from mpkc.ir.rewrite import map_values
from mpkc.ir.values import Activation, Constant
from mpkc.ops.attention import Attention
from mpkc.ops.elementwise import Elementwise, Output
from mpkc.ops.experts import ExpertDown, ExpertLinear, ExpertUp
from mpkc.ops.generated import Generated, elementwise
from mpkc.ops.generic_forms import (
    float32_table,
    formula_expression,
    generic_elementwise,
    generic_embedding,
    generic_linear,
    generic_norm,
)
from mpkc.ops.head_linear import HeadLinear
from mpkc.ops.linear import Linear
from mpkc.ops.norm import Norm
from mpkc.ops.routing import Route
from mpkc.ops.row_attention import ExactAppend, ExactAttention
from mpkc.ops.tokens import Embed
from mpkc.passes.graph.add_sampling import sampled


def make_exact(graph: Graph) -> Graph:
    operators = [generic for operator in graph.operators for generic in _converted(operator)]
    if graph.is_decoder and isinstance(last := operators.pop(), Output):
        operators += sampled(last.input, last.output)
    return graph.with_operators(operators)


def _converted(operator: Operator) -> Iterator[Operator]:
    name = operator.name

    def in_float32(value: Activation | Constant) -> Activation | Constant:
        if isinstance(value, Activation):
            return value if value.element == "none" else replace(value, element="fp32")
        return float32_table(value, name)

    operator = map_values(operator, in_float32)
    match operator:
        case Embed():
            yield generic_embedding(operator)
        case Elementwise():
            yield generic_elementwise(operator)
        case Norm():
            yield generic_norm(operator)
        case ExpertUp():
            route = Route.of(name, operator.logits, operator.router, is_prefill=False)
            yield from (route, _expert_up(operator, route.output))
        case ExpertDown():
            yield _expert_down(operator, Route.of(name, operator.logits, operator.router, is_prefill=False).output)
        case Linear():
            yield from _linear(operator)
        case HeadLinear():
            yield operator.as_generic()
        case Attention():
            queries = ExactAppend.queries_of(operator)
            yield from (ExactAppend(name, queries, operator), ExactAttention(name, operator.output, operator, queries))
        case _:
            yield operator


def _linear(linear: Linear) -> Iterator[Operator]:
    first, *second = linear.matrices
    if second:
        between = replace(linear.output, name=f"{linear.output.name}.second")
        yield generic_linear(replace(linear, output=between, formula=PRODUCT, matrices=tuple(second)))
        linear = replace(linear, formula=substitute(linear.formula, {Product(1): between}), matrices=(first,))
    yield generic_linear(linear)


def _of_slot(experts: ExpertLinear, slot: Expr, column: Expr) -> tuple[Expr, Expr]:
    """Gives a chosen expert's row in the MoE weights, and its routing weight. The first source is the route."""
    router = experts.router
    expert = index.within(cast(load(0, slot), "int"), router.experts)
    return index.total([(expert, experts.expert_rows), (column, 1)]), load(0, index.total([(slot, 1)], router.chosen))


def _dot(source: int, matrix: Constant, row: Expr, start: Expr) -> Expr:
    """Gives the dot product of a matrix's row with the second source from `start` on."""
    k = index.loop_variable("k", matrix.columns)
    terms = load(1, index.total([(start, 1), (k, 1)])), load(source, index.total([(row, matrix.columns), (k, 1)]))
    return make("reduce", [k, call("mul", *terms)], "sum", "float")


def _expert_up(up: ExpertUp, route: Activation) -> Generated:
    sources = [route, up.input, *dict.fromkeys([*up.matrices, *up.formula_operands()])]

    def element(at: Expr) -> Expr:
        row, weight = _of_slot(up, *index.unflat(at, (up.router.chosen, up.expert_rows)))
        dots = (_dot(sources.index(matrix), matrix, row, index.ZERO) for matrix in up.matrices)
        if up.router.weighs_input:
            return formula_expression(up.formula, sources, row, *(call("mul", dot, weight) for dot in dots))
        return call("mul", formula_expression(up.formula, sources, row, *dots), weight)

    return elementwise(up.name, up.output, tuple(sources), element)


def _expert_down(down: ExpertDown, route: Activation) -> Generated:
    sources = [route, down.input, *down.matrices, *filter(None, [down.bias]), *down.formula_operands()]

    def element(at: Expr) -> Expr:
        slot = index.loop_variable("slot", down.router.chosen)
        row, weight = _of_slot(down, slot, at)
        term = _dot(2, down.matrices[0], row, index.total([(slot, down.input.width // down.router.chosen)]))
        term = call("add", term, call("mul", weight, load(3, row))) if down.bias else term
        return formula_expression(down.formula, sources, at, make("reduce", [slot, term], "sum", "float"))

    return elementwise(down.name, down.output, tuple(sources), element)
