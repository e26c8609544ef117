"""Conditions on the sizes of a model's inputs. An exported graph is the model only at sizes that meet them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np


class Size(NamedTuple):
    input: str
    axis: int

    def __str__(self) -> str:
        return f"{self.input}.{self.axis}"  # as --dim names it


@dataclass(frozen=True)
class Operation:
    name: str
    operands: tuple["Term", ...]


Term: TypeAlias = Operation | Size | float


class _Meaning(NamedTuple):
    numpy: Callable[..., Any]
    text: str
    cpp: str | None = None  # if it differs from the text


# All numbers are float64, which holds any size exactly, and can't be made to take unbounded time or memory.
OPERATIONS = {
    "add": _Meaning(np.add, "({} + {})"),
    "sub": _Meaning(np.subtract, "({} - {})"),
    "mul": _Meaning(np.multiply, "({} * {})"),
    "div": _Meaning(np.divide, "({} / {})"),
    "floor_div": _Meaning(np.floor_divide, "({} // {})", "std::floor({} / {})"),
    "mod": _Meaning(np.mod, "({} % {})", "({0} - {1} * std::floor({0} / {1}))"),
    "pow": _Meaning(np.power, "({} ** {})", "std::pow({}, {})"),
    "min": _Meaning(np.minimum, "min({}, {})", "std::fmin({}, {})"),
    "max": _Meaning(np.maximum, "max({}, {})", "std::fmax({}, {})"),
    "floor": _Meaning(np.floor, "floor({})", "std::floor({})"),
    "ceil": _Meaning(np.ceil, "ceil({})", "std::ceil({})"),
    "trunc": _Meaning(np.trunc, "trunc({})", "std::trunc({})"),
    "round": _Meaning(np.rint, "round({})", "std::nearbyint({})"),
    "sqrt": _Meaning(np.sqrt, "sqrt({})", "std::sqrt({})"),
    "abs": _Meaning(np.abs, "abs({})", "std::fabs({})"),
    "lt": _Meaning(np.less, "({} < {})"),
    "le": _Meaning(np.less_equal, "({} <= {})"),
    "gt": _Meaning(np.greater, "({} > {})"),
    "ge": _Meaning(np.greater_equal, "({} >= {})"),
    "eq": _Meaning(np.equal, "({} == {})"),
    "ne": _Meaning(np.not_equal, "({} != {})"),
    "and": _Meaning(np.logical_and, "({} and {})"),
    "or": _Meaning(np.logical_or, "({} or {})"),
    "not": _Meaning(np.logical_not, "(not {})"),
    "choose": _Meaning(np.where, "({1} if {0} else {2})", "({} ? {} : {})"),
}


def value_of(term: Term, size_of: Callable[[Size], Any]) -> Any:
    """The sizes may be arrays, and then so is the value."""
    if not isinstance(term, Operation):
        return np.asarray(size_of(term) if isinstance(term, Size) else term, np.float64)
    with np.errstate(all="ignore"):
        operands = (value_of(operand, size_of) for operand in term.operands)
        return np.asarray(OPERATIONS[term.name].numpy(*operands), np.float64)


def sizes_in(term: Term) -> Iterator[Size]:
    if isinstance(term, Size):
        yield term
    elif isinstance(term, Operation):
        for operand in term.operands:
            yield from sizes_in(operand)


def substituted(term: Term, replace: Callable[[Size], Term]) -> Term:
    if isinstance(term, Operation):
        return Operation(term.name, tuple(substituted(operand, replace) for operand in term.operands))
    return replace(term) if isinstance(term, Size) else term


def as_text(condition: Term) -> str:
    def text_of(term: Term) -> str:
        if isinstance(term, Operation):
            return OPERATIONS[term.name].text.format(*map(text_of, term.operands))
        return str(term) if isinstance(term, Size) else f"{term:.17g}"

    text = text_of(condition)
    return text[1:-1] if isinstance(condition, Operation) and text.startswith("(") else text


def as_cpp(term: Term) -> str:
    """An expression over `leading`, the sizes of the leading dimensions that all inputs of a graph of rows share."""
    if isinstance(term, Operation):
        meaning = OPERATIONS[term.name]
        return (meaning.cpp or meaning.text).format(*map(as_cpp, term.operands))
    return f"leading[{term.axis}]" if isinstance(term, Size) else f"({float(term)!r})"
