"""Defines what the operators of prefill steps share, and those of them that take a token at a time."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from mpkc._runtime import MAX_PREFILL_TOKENS
from mpkc.ir.operator import NamedOperands, Operator, Settings, Values
from mpkc.ir.regions import Region
from mpkc.ir.values import Activation, Layout
from mpkc.ops.elementwise import Elementwise
from mpkc.ops.norm import Norm
from mpkc.ops.tokens import Embed
from mpkc.support.arrays import Array, ceil_div

MIN_ROWS = 8  # A task has at least a row for each warp.


def row_tiles(rows: int, max_tiles: int) -> list[tuple[int, int]]:
    """Returns (first, count) of each tile. Tiles have a power of two of rows, so that none straddles two panels."""
    count = max(1 << (ceil_div(rows, max(max_tiles, 1)) - 1).bit_length(), MIN_ROWS)
    return [(first, min(count, rows - first)) for first in range(0, rows, count)]


@dataclass(frozen=True)
class GatherSettings(Settings):
    width: int


@dataclass(frozen=True)
class PrefillOperator(Operator):
    """By default, a task takes some whole rows, and its output lies in panels, as abi/layout.h says.

    A prefill step has all its 16-bit activations in panels. A general program has only its linears' inputs there.
    """

    @classmethod
    def of(cls, operator: Operator, **changes: Any) -> Self:
        return cls(**{field.name: getattr(operator, field.name) for field in fields(operator)} | changes)

    @property
    def layout(self) -> Layout | None:
        return "row_major" if self.output.rows else "panels"

    def layout_of(self, value: Activation) -> Layout | None:
        return "panels" if value == self.output else self.layout

    def tiles(self, rows: int, workers: int) -> list[Region]:
        return [Region(first, count, 0, self.output.width) for first, count in row_tiles(rows, workers)]


@dataclass(frozen=True)
class PrefillEmbed(PrefillOperator, Embed):
    kernel = "PrefillEmbed"


@dataclass(frozen=True)
class PrefillNorm(PrefillOperator, Norm):
    kernel = "PrefillNorm"
    header = "rowwise/prefill_rows"


@dataclass(frozen=True)
class PrefillElementwise(PrefillOperator, Elementwise):
    kernel = "PrefillElementwise"
    header = "rowwise/prefill_rows"


@dataclass(frozen=True)
class Gather(PrefillOperator):
    """Moves the tokens that need logits to the front, so that the head skips the others. It evaluates to its input."""

    kernel = "Gather"
    header = "rowwise/prefill_rows"

    input: Activation

    def named_operands(self) -> NamedOperands:
        return {"input": self.input, "output": self.output}

    def regions_read(self, tile: Region) -> list[tuple[Activation, Region]]:
        return [(self.input, tile._replace(row=0, rows=MAX_PREFILL_TOKENS))]

    def settings(self, rows: int, workers: int) -> Settings:
        return GatherSettings(width=self.output.width)

    def evaluate(self, values: Values, feeds: Mapping[str, Array]) -> Array:
        return values[self.input]
