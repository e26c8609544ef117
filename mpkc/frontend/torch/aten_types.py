"""Finds the number types of ATen operators. The graph gives those of results; that of compared operands is derived."""

from collections.abc import Sequence
from typing import Any

from mpkc.frontend.trace.dtypes import kind_of_type, promoted_type
from mpkc.frontend.trace.node import Node
from mpkc.frontend.trace.tracer import Tracer
from mpkc.frontend.trace.typed_steps import exact_operands

CONVERSIONS = {"to", "_to_copy", "type_as", "copy", "fill", "slice_scatter", "select_scatter"}
COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne"}
# These operators are discontinuous, so this many of their first arguments must be rounded as PyTorch rounds them.
_JUMPING = dict.fromkeys([*COMPARISONS, "remainder", "fmod"], 2) | dict.fromkeys(["floor", "ceil", "trunc", "round"], 1)
_NUMBER_TYPES = {bool: "bool", int: "int64", float: "float32"}


def working_type(name: str, result_types: Sequence[str], arguments: Sequence[Any], types: Sequence[str | None]) -> str:
    """Returns the type in which an operator computes. `types` has that of each argument that is a tensor."""
    tensors = [(argument.rank, dtype) for argument, dtype in zip(arguments, types, strict=True) if dtype]
    if name in COMPARISONS:
        return promoted_type(
            (dtype for rank, dtype in tensors if rank),
            (dtype for rank, dtype in tensors if not rank),
            (_NUMBER_TYPES[type(argument)] for argument in arguments if type(argument) in _NUMBER_TYPES),
        )
    if name in CONVERSIONS or not tensors or kind_of_type(result_types[0]) == "float":
        return result_types[0]
    return tensors[0][1] if kind_of_type(tensors[0][1]) == "float" else result_types[0]


def with_exact_operands(
    t: Tracer, name: str, arguments: list[Any], types: Sequence[str | None], dtype: str
) -> list[Any]:
    if name in CONVERSIONS and kind_of_type(dtype) == "int":
        source = 0 if name in ("to", "_to_copy", "type_as") else 1
        if (source_type := types[source]) and kind_of_type(source_type) == "float":
            return [*arguments[:source], *exact_operands(t, [arguments[source]], source_type), *arguments[source + 1 :]]
    divides = name in ("floor_divide", "div")
    if count := _JUMPING.get(name, 2 if divides and kind_of_type(dtype) == "int" else 0):
        return [*exact_operands(t, arguments[:count], dtype), *arguments[count:]]
    return arguments


def value_types(name: str, result: Node, argument_types: Sequence[str]) -> Sequence[str]:
    """Returns the types of the arguments whose values become the result's, which is narrowed if it can't hold them."""
    if name in ("to", "_to_copy", "type_as"):
        return argument_types[:1]
    if name in ("copy", "fill", "slice_scatter", "select_scatter"):
        return argument_types[1:2]
    return [dtype for dtype in argument_types if kind_of_type(dtype) == result.kind == "float"]
