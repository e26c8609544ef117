"""Spells row operators as generic tasks, which read and write any element type and compute in float32."""

from collections.abc import Sequence
from dataclasses import replace

from mpkc.errors import UnsupportedError
from mpkc.ir import index
from mpkc.ir.expression import Expr, call, cast, literal, load, make
from mpkc.ir.formula import Call, Formula, Product
from mpkc.ir.values import Activation, Constant
from mpkc.ops import products
from mpkc.ops.elementwise import Elementwise
from mpkc.ops.generated import TOKEN, Generated, elementwise, look_up
from mpkc.ops.linear import Linear
from mpkc.ops.norm import Norm
from mpkc.ops.products import Axes, Matmul
from mpkc.ops.tokens import Embed
from mpkc.support.limits import MAX_INDEXED


def float32_table(constant: Constant, operator_name: str) -> Constant:
    if constant.rows * constant.columns > MAX_INDEXED:
        raise UnsupportedError(f"the weights at {operator_name} are too large for float32; use --dtype bf16 or fp16")
    return replace(constant, kind="table")


def formula_expression(
    formula: Formula, sources: Sequence[Activation | Constant], at: Expr, *operator_products: Expr
) -> Expr:
    """Returns the formula's value at the flat index `at`."""
    if isinstance(formula, Call):
        arguments = (formula_expression(argument, sources, at, *operator_products) for argument in formula.arguments)
        return cast(call(formula.function, *arguments), "float")
    if isinstance(formula, Constant):
        return load(sources.index(formula), index.remainder(at, formula.rows))
    if isinstance(formula, Activation):
        return load(sources.index(formula), at)
    return operator_products[formula.index] if isinstance(formula, Product) else literal(formula, "float")


def generic_embedding(embed: Embed) -> Generated:
    return look_up(embed.name, embed.output, (float32_table(embed.table, embed.name),), TOKEN)


def generic_elementwise(operator: Elementwise) -> Generated:
    sources = tuple(operator.formula_operands())
    return elementwise(
        operator.name, operator.output, sources, lambda at: formula_expression(operator.formula, sources, at)
    )


def generic_norm(norm: Norm) -> Generated:
    width, sources = norm.output.width, (norm.input, *norm.formula_operands())
    outer = index.loop_variable("outer", 1)
    inner, column = index.loop_variable("inner", width), index.loop_variable("k", width)

    def mean(term: Expr) -> Expr:
        return call("div", make("reduce", [column, term], "sum", "float"), literal(width, "float"))

    def centered(at: Expr) -> Expr:
        return call("sub", load(0, at), mean(load(0, column))) if norm.centered else load(0, at)

    variance = mean(call("mul", centered(column), centered(column)))
    deviation = call("sqrt", call("add", variance, literal(norm.epsilon, "float")))
    value = formula_expression(norm.formula, sources, inner, call("div", centered(inner), deviation))
    return Generated(norm.name, norm.output, sources, outer, inner, value, inner)


def generic_linear(linear: Linear) -> Matmul:
    """The linear must have one matrix and no norm. The result doesn't use tensor cores."""
    matrix = float32_table(linear.matrices[0], linear.name)
    axes, sources = Axes.of(1, 1, matrix.rows, matrix.columns), (linear.input, matrix, *linear.formula_operands())
    operands = load(0, axes.depth), load(1, index.flat((axes.column, axes.depth), (matrix.rows, matrix.columns)))
    result = formula_expression(linear.formula, sources, axes.column, products.PRODUCT)
    return Matmul(linear.name, linear.output, sources, axes, *operands, result, axes.column, exact=True)
