"""LayerNorm and RMSNorm."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from mpkc.ir.formula import evaluate
from mpkc.ir.operator import FormulaOperator, Settings, Values
from mpkc.ir.values import Activation, Array, Constant, Operand


def normalise(x: Array, epsilon: float) -> Array:
    return np.asarray(x / np.sqrt(np.mean(x * x, -1, keepdims=True) + epsilon))


@dataclass(frozen=True)
class RmsNorm:
    """A norm that another operator applies to its own input."""

    gain: Constant
    epsilon: float

    def apply(self, x: Array) -> Array:
        return np.asarray(normalise(x, self.epsilon) * self.gain.read())

    def __str__(self) -> str:
        return f"rms({self.gain}, {self.epsilon:g})"


@dataclass(frozen=True)
class Norm(FormulaOperator):
    """The formula of the normalised input, which applies any gain and bias."""

    header = "norm"

    input: Activation
    epsilon: float
    centered: bool = False

    def operands(self) -> list[Operand | None]:
        return [self.input, self.output, *self.formula_operands()]

    def whole_inputs(self) -> list[Activation]:
        return [self.input]

    def settings(self, rows: int, workers: int) -> Settings:
        return {**self.formula_settings(), "Centered": self.centered, "Epsilon": self.epsilon}

    def evaluate(self, values: Values, feeds: Mapping[str, Array]) -> Array:
        x = values[self.input]
        x = x - x.mean(-1, keepdims=True) if self.centered else x
        return evaluate(self.formula, values, (normalise(x, self.epsilon),))

    def fault(self) -> str | None:
        return "its input has another width" if self.input.width != self.output.width else super().fault()
