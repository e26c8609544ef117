"""Elementwise expressions, which tasks compute in float32."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from mpkc.ir.functions import FUNCTIONS
from mpkc.ir.values import Activation, Array, Constant


@dataclass(frozen=True)
class Product:
    """What the operator itself computed for this element: a dot product, or a normalised value."""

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
    """Every part, after its own parts."""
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


def vector_applied(formula: Formula, function: str) -> Constant | None:
    """The vector, if the formula only adds it to the product or multiplies by it."""
    if isinstance(formula, Call) and formula.function == function and PRODUCT in formula.arguments:
        return next((argument for argument in formula.arguments if isinstance(argument, Constant)), None)
    return None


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
