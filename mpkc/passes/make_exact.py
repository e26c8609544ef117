"""For --dtype fp32, spells operators over rows as generic ones. The fast tasks hold 16-bit elements alone."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from mpkc.errors import UnsupportedError
from mpkc.ir import index
from mpkc.ir.expression import Expr, call, cast, literal, load, make
from mpkc.ir.formula import PRODUCT, Call, Formula, Product, substitute
from mpkc.ir.graph import Graph
from mpkc.ir.operator import Operator
from mpkc.ir.values import Activation, Constant
from mpkc.limits import MOST_INDEXED
from mpkc.ops import products
from mpkc.ops.attention import Attention
from mpkc.ops.elementwise import Elementwise, Output
from mpkc.ops.exact import ExactAppend, ExactAttention
from mpkc.ops.experts import ExpertDown, ExpertLinear, ExpertUp
from mpkc.ops.generated import TOKEN, Generated, elementwise, look_up
from mpkc.ops.linear import Linear
from mpkc.ops.norm import Norm
from mpkc.ops.products import Axes, Matmul
from mpkc.ops.routing import Route
from mpkc.ops.tokens import Embed
from mpkc.passes.add_sampling import sampled

Value = TypeVar("Value", bound=Activation | Constant)


def make_exact(graph: Graph) -> Graph:
    operators = [own for operator in graph.operators for own in _converted(operator)]
    if graph.is_decoder and isinstance(last := operators.pop(), Output):
        operators += sampled(last.input, last.output)
    return graph.with_operators(operators)


def _wider(value: Value) -> Value:
    return replace(value, element="fp32") if isinstance(value, Activation) else replace(value, kind="table")


def _all_wider(values: Sequence[Value]) -> tuple[Value, ...]:
    return tuple(map(_wider, values))


def _converted(operator: Operator) -> Iterator[Operator]:
    name, output = operator.name, _wider(operator.output)
    if any(isinstance(own, Constant) and own.rows * own.columns > MOST_INDEXED for own in operator.operands()):
        raise UnsupportedError(f"the weights at {name} are too large for --dtype fp32; use bf16 or fp16")
    match operator:
        case Embed():
            yield look_up(name, output, (_wider(operator.table),), TOKEN)
        case Elementwise():
            sources = operator.formula_operands()
            yield elementwise(name, output, _all_wider(sources), lambda at: _spelled(operator.formula, sources, at))
        case Norm():
            yield _norm(operator)
        case ExpertUp():
            route = Route.of(name, _wider(operator.logits), operator.router, wide=False)
            yield from (route, _expert_up(operator, route.output))
        case ExpertDown():
            yield _expert_down(operator, Route.of(name, operator.logits, operator.router, wide=False).output)
        case Linear():
            yield from _linear(operator)
        case Attention():
            norms = tuple(replace(norm, gain=_wider(norm.gain)) for norm in operator.norms)
            own = replace(operator, projections=_all_wider(operator.projections), norms=norms)
            queries = replace(output, name=f"{output.name}.queries")
            yield from (ExactAppend(name, queries, own), ExactAttention(name, output, own, queries))
        case Generated():
            yield replace(operator, output=output, sources=_all_wider(operator.sources))
        case Output():
            yield replace(operator, input=_wider(operator.input))
        case _:
            yield replace(operator, output=output)


def _spelled(formula: Formula, sources: Sequence[Activation | Constant], at: Expr, *own_products: Expr) -> Expr:
    if isinstance(formula, Call):
        return cast(
            call(formula.function, *(_spelled(own, sources, at, *own_products) for own in formula.arguments)), "float"
        )
    if isinstance(formula, Activation | Constant):
        return load(sources.index(formula), at)
    return own_products[formula.index] if isinstance(formula, Product) else literal(formula, "float")


def _norm(norm: Norm) -> Generated:
    width, sources = norm.output.width, [norm.input, *norm.formula_operands()]
    outer, inner, column = index.loop_variable("outer", 1), *(index.loop_variable(own, width) for own in ("inner", "k"))

    def mean(term: Expr) -> Expr:
        return call("div", make("reduce", [column, term], "sum", "float"), literal(width, "float"))

    def centered(at: Expr) -> Expr:
        return call("sub", load(0, at), mean(load(0, column))) if norm.centered else load(0, at)

    root = call(
        "sqrt", call("add", mean(call("mul", centered(column), centered(column))), literal(norm.epsilon, "float"))
    )
    value = _spelled(norm.formula, sources, inner, call("div", centered(inner), root))
    return Generated(norm.name, _wider(norm.output), _all_wider(sources), outer, inner, value, inner)


def _linear(linear: Linear) -> Iterator[Operator]:
    matrix, *second = linear.matrices
    if second:
        between = replace(linear.output, name=f"{linear.output.name}.second")
        yield from _linear(replace(linear, output=between, formula=PRODUCT, matrices=tuple(second)))
        linear = replace(linear, formula=substitute(linear.formula, {Product(1): between}))
    axes, sources = Axes.of(1, 1, matrix.rows, matrix.columns), [linear.input, matrix, *linear.formula_operands()]
    operands = load(0, axes.depth), load(1, index.flat((axes.column, axes.depth), (matrix.rows, matrix.columns)))
    result = _spelled(linear.formula, sources, axes.column, products.PRODUCT)
    yield Matmul(
        linear.name, _wider(linear.output), _all_wider(sources), axes, *operands, result, axes.column, exact=True
    )


def _of_slot(experts: ExpertLinear, slot: Expr, column: Expr) -> tuple[Expr, Expr]:
    """The row of the experts' constants, and the slot's weight. The first source is the route."""
    router = experts.router
    expert = index.within(cast(load(0, slot), "int"), router.experts)
    return index.total([(expert, experts.expert_rows), (column, 1)]), load(0, index.total([(slot, 1)], router.chosen))


def _dot(source: int, matrix: Constant, row: Expr, start: Expr) -> Expr:
    """Of a matrix's row, and the second source from `start` on."""
    k = index.loop_variable("k", matrix.columns)
    terms = load(1, index.total([(start, 1), (k, 1)])), load(source, index.total([(row, matrix.columns), (k, 1)]))
    return make("reduce", [k, call("mul", *terms)], "sum", "float")


def _expert_up(up: ExpertUp, route: Activation) -> Generated:
    sources = [route, up.input, *dict.fromkeys([*up.matrices, *up.formula_operands()])]

    def element(at: Expr) -> Expr:
        row, weight = _of_slot(up, *index.unflat(at, (up.router.chosen, up.expert_rows)))
        dots = (_dot(sources.index(matrix), matrix, row, index.ZERO) for matrix in up.matrices)
        return call("mul", _spelled(up.formula, sources, row, *dots), weight)

    return elementwise(up.name, _wider(up.output), _all_wider(sources), element)


def _expert_down(down: ExpertDown, route: Activation) -> Generated:
    sources = [route, down.input, *down.matrices, *filter(None, [down.bias]), *down.formula_operands()]

    def element(at: Expr) -> Expr:
        slot = index.loop_variable("slot", down.router.chosen)
        row, weight = _of_slot(down, slot, at)
        term = _dot(2, down.matrices[0], row, index.total([(slot, down.input.width // down.router.chosen)]))
        term = call("add", term, call("mul", weight, load(3, row))) if down.bias else term
        return _spelled(down.formula, sources, at, make("reduce", [slot, term], "sum", "float"))

    return elementwise(down.name, _wider(down.output), _all_wider(sources), element)
