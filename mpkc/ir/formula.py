"""Elementwise expressions, which tasks compute in float32."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from mpkc.ir.functions import FUNCTIONS
from mpkc.ir.values import Activation, Constant
from mpkc.support.arrays import Array


@dataclass(frozen=True)
class Product:
    """This stands for what the operator computed before its epilogue: a dot product, or a normalised value."""

    index: int = 0

    def __str__(self) -> str:
        return f"${self.index}"


@dataclass(frozen=True)
class Call:
    function: str
    arguments: tuple["Formula", ...]

    def __str__(self) -> str:
        return f"{self.function}({', '.join(map(str, self.arguments))})"


Formula: TypeAlias = Call | Product | Activation | Constant | float
PRODUCT = Product()


def walk(formula: Formula) -> Iterator[Formula]:
    """Yields every part of the formula, after its arguments."""
    if isinstance(formula, Call):
        for argument in formula.arguments:
            yield from walk(argument)
    yield formula


def tensors_of(formula: Formula) -> list[Activation]:
    return list(dict.fromkeys(part for part in walk(formula) if isinstance(part, Activation)))


def vectors_of(formula: Formula) -> list[Constant]:
    return list(dict.fromkeys(part for part in walk(formula) if isinstance(part, Constant)))


def substitute(formula: Formula, replacements: Mapping[Formula, Formula]) -> Formula:
    if isinstance(formula, Call):
        return Call(formula.function, tuple(substitute(argument, replacements) for argument in formula.arguments))
    return replacements.get(formula, formula)


def without_vector(formula: Formula, function: str) -> tuple[Formula, Constant | None]:
    """If the formula ends by adding or multiplying a vector, gives the rest of the formula and that vector."""
    if isinstance(formula, Call) and formula.function == function:
        rest, vector = sorted(formula.arguments, key=lambda argument: isinstance(argument, Constant))
        if isinstance(vector, Constant):
            return rest, vector
    return formula, None


def evaluate(formula: Formula, values: Mapping[Activation, Array], products: tuple[Array, ...] = ()) -> Array:
    match formula:
        case Call(function, arguments):
            results = [evaluate(argument, values, products) for argument in arguments]
            with np.errstate(all="ignore"):
                return np.asarray(FUNCTIONS[function].numpy(*results), np.float64)
        case Product(index):
            return products[index]
        case Activation():
            return values[formula]
        case Constant():
            return formula.read()
    return np.asarray(formula, np.float64)
