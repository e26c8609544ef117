"""Defines the elementwise operators: a formula, and the copies from and to the caller's tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from mpkc.ir.formula import evaluate
from mpkc.ir.operator import FormulaOperator, NamedOperands, Operator, Settings, Values
from mpkc.ir.regions import Region
from mpkc.ir.values import Activation, Layout
from mpkc.ops.tiling import split_columns
from mpkc.support.arrays import Array, ceil_div

MIN_ELEMENTS = 256  # Each thread of a task gets at least one.


def _column_tiles(width: int, rows: int, workers: int) -> list[Region]:
    max_tiles = min(workers, ceil_div(rows * width, MIN_ELEMENTS))
    return [Region(0, rows, first, count) for first, count in split_columns(width, 8, max_tiles)]


@dataclass(frozen=True)
class CopySettings(Settings):
    width: int
    port: int
    float_buffer: bool  # The activation is float32.
    in_panels: bool


@dataclass(frozen=True)
class Elementwise(FormulaOperator):
    kernel = "Elementwise"
    header = "rowwise/elementwise"

    def named_operands(self) -> NamedOperands:
        return {"output": self.output, "epilogue_operands": self.formula_operands()}

    def tiles(self, rows: int, workers: int) -> list[Region]:
        return _column_tiles(self.output.width, rows, workers)

    def settings(self, rows: int, workers: int) -> Settings:
        return self.epilogue_settings()

    def evaluate(self, values: Values, feeds: Mapping[str, Array]) -> Array:
        return evaluate(self.formula, values)


@dataclass(frozen=True)
class _Copy(Operator):
    header = "rowwise/elementwise"

    port: int
    is_prefill: bool = field(default=False, kw_only=True)  # An activation of 16 bits lies in panels.

    @property
    def layout(self) -> Layout | None:
        return "panels" if self.is_prefill else "row_major"

    def tiles(self, rows: int, workers: int) -> list[Region]:
        return _column_tiles(self.output.width, rows, workers)

    def settings(self, rows: int, workers: int) -> Settings:
        (buffer,) = self.operands()
        is_float32 = isinstance(buffer, Activation) and buffer.element == "fp32"
        return CopySettings(
            width=self.output.width,
            port=self.port,
            float_buffer=is_float32,
            in_panels=self.is_prefill and not is_float32,
        )


@dataclass(frozen=True)
class Input(_Copy):
    """Its name is that of its port."""

    kernel = "Input"

    def named_operands(self) -> NamedOperands:
        return {"output": self.output}

    def evaluate(self, values: Values, feeds: Mapping[str, Array]) -> Array:
        return np.asarray(feeds[self.name], np.float64).reshape(-1, self.output.width)


@dataclass(frozen=True)
class Output(_Copy):
    kernel = "Output"

    input: Activation

    def named_operands(self) -> NamedOperands:
        return {"input": self.input}

    def regions_read(self, tile: Region) -> list[tuple[Activation, Region]]:
        return [(self.input, tile)]

    def evaluate(self, values: Values, feeds: Mapping[str, Array]) -> Array:
        return values[self.input]
