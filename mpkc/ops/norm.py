"""Defines LayerNorm and RMSNorm."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from mpkc.ir.formula import PRODUCT, Call, Formula, evaluate
from mpkc.ir.operator import EpilogueSettings, FormulaOperator, NamedOperands, Settings, Values
from mpkc.ir.values import Activation, Constant, Weight
from mpkc.support.arrays import Array


def normalise(x: Array, epsilon: float, centered: bool) -> Array:
    x = x - x.mean(-1, keepdims=True) if centered else x
    return np.asarray(x / np.sqrt(np.mean(x * x, -1, keepdims=True) + epsilon))


@dataclass(frozen=True)
class InputNorm:
    """Another operator applies this norm to its own input. With a bias it is a LayerNorm, and else an RMSNorm."""

    gain: Constant  # This is the norm's weight. The field's name is part of the format of operators.json.
    epsilon: float
    bias: Constant | None = None

    @staticmethod
    def of(
        width: int, epsilon: float, centered: bool, gain: Constant | None, bias: Constant | None
    ) -> "InputNorm | None":
        def filled(name: str, value: float) -> Constant:
            return Constant.of("vector", Weight.derive(name, np.full(width, value)))

        if bias and not centered:
            return None
        return InputNorm(gain or filled("ones", 1), epsilon, (bias or filled("zeros", 0)) if centered else None)

    @property
    def formula(self) -> Formula:
        scaled = Call("mul", (PRODUCT, self.gain))
        return Call("add", (scaled, self.bias)) if self.bias else scaled

    def apply(self, x: Array) -> Array:
        return evaluate(self.formula, {}, (normalise(x, self.epsilon, bool(self.bias)),))

    def __str__(self) -> str:
        return (
            f"layer({self.gain}, {self.bias}, {self.epsilon:g})" if self.bias else f"rms({self.gain}, {self.epsilon:g})"
        )


@dataclass(frozen=True)
class NormSettings(Settings):
    epilogue: EpilogueSettings
    centered: bool  # The norm is a LayerNorm rather than an RMSNorm.
    epsilon: float


@dataclass(frozen=True)
class Norm(FormulaOperator):
    """Normalises the input. Its epilogue applies any norm weight and bias."""

    kernel = "Norm"
    header = "rowwise/norm"

    input: Activation
    epsilon: float
    centered: bool = False

    def named_operands(self) -> NamedOperands:
        return {"input": self.input, "output": self.output, "epilogue_operands": self.formula_operands()}

    def whole_inputs(self) -> list[Activation]:
        return [self.input]

    def settings(self, rows: int, workers: int) -> Settings:
        return NormSettings(self.epilogue_settings(), centered=self.centered, epsilon=self.epsilon)

    def evaluate(self, values: Values, feeds: Mapping[str, Array]) -> Array:
        return evaluate(self.formula, values, (normalise(values[self.input], self.epsilon, self.centered),))

    def traits(self) -> list[str]:
        return ["LayerNorm" if self.centered else "RMSNorm", *super().traits()]

    def fault(self) -> str | None:
        return "its input has another width" if self.input.width != self.output.width else super().fault()
