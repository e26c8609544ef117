"""The two ends of a decoder's step: from a token to its embedding, and from the logits to the next token."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from mpkc.ir.operator import Operator, Settings, Values
from mpkc.ir.regions import Region
from mpkc.ir.values import Activation, Array, Constant, Operand
from mpkc.ops.linear import GROUP_ROWS
from mpkc.ops.tiling import split_columns

TOKENS_PORT = "input_ids"
LOGITS_PORT = "logits"


@dataclass(frozen=True)
class Embed(Operator):
    header = "embed"

    table: Constant

    def operands(self) -> list[Operand | None]:
        return [self.table, self.output]

    def settings(self, rows: int, workers: int) -> Settings:
        return {"Width": self.output.width}

    def evaluate(self, values: Values, feeds: Mapping[str, Array]) -> Array:
        return np.asarray(self.table.read()[feeds[TOKENS_PORT]])

    def fault(self) -> str | None:
        return "its table has another width" if self.table.columns != self.output.width else None


@dataclass(frozen=True)
class Sample(Operator):
    """Checks each row of the head's logits, and picks its token. Its meaning is the logits."""

    header = "sample"
    pooled = True

    input: Activation

    def operands(self) -> list[Operand | None]:
        return [self.input]

    def tiles(self, rows: int, workers: int) -> list[Region]:
        return [Region(0, rows, 0, self.output.width)] * min(rows, workers)

    def settings(self, rows: int, workers: int) -> Settings:
        return {"Tiles": len(split_columns(self.input.width, GROUP_ROWS, workers)), "Workers": workers}

    def evaluate(self, values: Values, feeds: Mapping[str, Array]) -> Array:
        return values[self.input]
