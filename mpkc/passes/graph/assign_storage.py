"""Chooses between 16 bits and float32 for each activation and vector, once fusion has shown which are stored at all.

The frontend makes an activation float32 unless the model's graph holds it in the kernel's 16-bit type. It stays so,
except where all its readers round it anyway, or where it is a decoder's residual stream.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from mpkc.ir.formula import PRODUCT, Call, Formula, substitute, tensors_of, vectors_of
from mpkc.ir.graph import Graph
from mpkc.ir.operator import FormulaOperator, Operator
from mpkc.ir.rewrite import map_values
from mpkc.ir.values import Activation, Constant
from mpkc.ops.attention import Attention
from mpkc.ops.drafting import StoreFeatures
from mpkc.ops.elementwise import Elementwise
from mpkc.ops.experts import ExpertDown, ExpertLinear
from mpkc.ops.generated import Generated
from mpkc.ops.generic_forms import generic_elementwise, generic_embedding, generic_norm
from mpkc.ops.head_linear import HeadLinear
from mpkc.ops.large_attention import LargeAttention
from mpkc.ops.linear import Linear
from mpkc.ops.norm import Norm
from mpkc.ops.products import TensorProduct
from mpkc.ops.scan import Scan
from mpkc.ops.tokens import Embed


def assign_storage(graph: Graph) -> Graph:
    rounded = set() if graph.dtype == "fp32" else _rounded_activations(graph)
    elements = dict.fromkeys(rounded, "model") | dict.fromkeys(_gates_of_states(graph), "fp32")

    def stored(value: Activation | Constant) -> Activation | Constant:
        return replace(value, element=elements[value]) if isinstance(value, Activation) and value in elements else value

    operators: dict[Activation, Operator] = {}
    for operator in graph.operators:
        if any(value in elements for value in (operator.output, *operator.inputs())):
            operator = map_values(operator, stored)
        for runnable in _runnable(_with_float32_vectors(operator, graph.dtype), operators):
            operators.setdefault(runnable.output, runnable)
    return graph.with_operators(operators.values())


def _rounded_activations(graph: Graph) -> set[Activation]:
    users = graph.users()
    rounded: set[Activation] = set()

    def is_rounded_by(user: Operator, value: Activation) -> bool:
        if isinstance(user, TensorProduct):
            return value in user.rounded_inputs()
        has_16_bit_output = user.output.element == "model" or user.output in rounded
        if not isinstance(user, FormulaOperator):
            return isinstance(user, Attention | HeadLinear | StoreFeatures) or (
                isinstance(user, Generated) and has_16_bit_output and user.only_moves()
            )
        if isinstance(user, Norm) and value == user.input:
            return False
        if isinstance(user, ExpertLinear) and value == user.logits:
            return False
        is_residual = graph.is_decoder and has_16_bit_output and _is_addend(value, user.formula)
        return is_residual or value not in tensors_of(user.formula)

    # Going backwards, the outputs of a value's users have been decided.
    for operator in reversed(graph.operators):
        value = operator.output
        if value.element != "fp32" or value.port:
            continue
        is_residual = graph.is_decoder and any(_normalises(user, value) for user in users[value])
        if (
            is_residual
            or isinstance(operator, Attention | HeadLinear)
            or all(is_rounded_by(user, value) for user in users[value])
        ):
            rounded.add(value)
    return rounded


def _gates_of_states(graph: Graph) -> list[Activation]:
    """Returns the linears' outputs of which many columns of a recurrent state share each element, such as time steps.

    Their rounding would not average out over those columns, and would stay in the state.
    """
    users = graph.users()
    return [
        value
        for operator in graph.operators
        if type(operator) is Linear and users[value := operator.output]
        if all(isinstance(user, Scan) and user.column.extent > value.width for user in users[value])
    ]


def _normalises(user: Operator, value: Activation) -> bool:
    return (isinstance(user, Norm) or (isinstance(user, Linear) and bool(user.norm))) and user.input == value


def _is_addend(value: Activation, formula: Formula) -> bool:
    """Whether the formula does no more with the value than scale it by constants and add to it."""
    if not isinstance(formula, Call) or value not in tensors_of(formula):
        return True
    is_constant = [isinstance(argument, float | Constant) for argument in formula.arguments]
    scales = (formula.function == "mul" and any(is_constant)) or (formula.function == "div" and is_constant[1])
    return (scales or formula.function == "add") and all(_is_addend(value, part) for part in formula.arguments)


def _with_float32_vectors(operator: Operator, dtype: str) -> Operator:
    """A formula's vector keeps its digits. The weights of a fused norm needn't, as they only scale a matmul operand."""
    if not isinstance(operator, FormulaOperator):
        return operator
    tables: dict[Formula, Formula] = {
        vector: replace(vector, kind="table")
        for vector in vectors_of(operator.formula)
        if any(piece.weight.element != dtype for piece in vector.pieces)
    }
    return replace(operator, formula=substitute(operator.formula, tables)) if tables else operator


def _runnable(operator: Operator, earlier: Mapping[Activation, Operator]) -> Iterator[Operator]:
    """Tasks that take only 16-bit tensors get a rounded copy, or give way to generic tasks."""
    if isinstance(operator, Linear) and operator.input.element == "fp32":
        copy = _rounded_copy(earlier[operator.input])
        operator = replace(operator, input=copy.output)
        yield copy
    if isinstance(operator, LargeAttention | HeadLinear | StoreFeatures):
        copies = {value: _rounded_copy(earlier[value]) for value in operator.inputs() if value.element == "fp32"}
        operator = map_values(operator, lambda value: copies[value].output if value in copies else value)
        yield from copies.values()
    is_float32 = operator.output.element == "fp32"
    if isinstance(operator, ExpertDown) and is_float32:
        total = replace(operator.output, name=f"{operator.output.name}.sum", element="model")
        yield replace(operator, output=total, formula=PRODUCT)
        operator = Elementwise(operator.name, operator.output, substitute(operator.formula, {PRODUCT: total}))
    if isinstance(operator, Norm) and (is_float32 or operator.input.element == "fp32"):
        yield generic_norm(operator)
    elif isinstance(operator, Elementwise) and is_float32:
        yield generic_elementwise(operator)
    elif isinstance(operator, Embed) and is_float32:
        yield generic_embedding(operator)
    elif isinstance(operator, HeadLinear) and not operator.suits_kernel:
        yield operator.as_generic()
    else:
        yield operator


def _rounded_copy(producer: Operator) -> Operator:
    output = replace(producer.output, name=f"{producer.output.name}.rounded", element="model")
    if isinstance(producer, Generated):
        # Computing the value a second time, beside the first, is quicker than waiting for it.
        return replace(producer, output=output)
    return generic_elementwise(Elementwise(producer.name, output, producer.output))
