"""Defines the two ends of a decoder's step: from a token to its embedding, and from the logits to the next token."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from mpkc._runtime import MAX_PREFILL_TOKENS
from mpkc.ir.operator import NamedOperands, Operator, Settings, Values
from mpkc.ir.regions import WHOLE, Region
from mpkc.ir.values import Activation, Constant, Layout, row_stride
from mpkc.ops.linear import CANDIDATE_BYTES, GROUP_ROWS, FormatSettings
from mpkc.ops.tiling import row_bands, split_columns
from mpkc.support.arrays import Array

TOKENS_PORT = "input_ids"
LOGITS_PORT = "logits"


@dataclass(frozen=True)
class EmbedSettings(Settings):
    width: int
    weight_format: FormatSettings


@dataclass(frozen=True)
class PublishSettings(Settings):
    width: int
    in_panels: bool
    float_logits: bool


@dataclass(frozen=True)
class RearmSettings(Settings):
    tasks: int


@dataclass(frozen=True)
class SampleSettings(Settings):
    tiles: int  # The head has this many tiles.
    workers: int
    tiles_sample: bool  # The head is a linear, whose tiles may each sample a candidate.


@dataclass(frozen=True)
class Embed(Operator):
    kernel = "Embed"
    header = "rowwise/embed"

    table: Constant

    def named_operands(self) -> NamedOperands:
        return {"table": self.table, "output": self.output}

    def settings(self, rows: int, workers: int) -> Settings:
        return EmbedSettings(width=self.output.width, weight_format=FormatSettings.of(self.table))

    def evaluate(self, values: Values, feeds: Mapping[str, Array]) -> Array:
        return np.asarray(self.table.read()[feeds[TOKENS_PORT]])

    def fault(self) -> str | None:
        return "its table has another width" if self.table.columns != self.output.width else None


@dataclass(frozen=True)
class Publish(Operator):
    """Does for logits in a buffer what the head's tasks do: stores them where a request asks, and finds the best."""

    kernel = "Publish"
    header = "sampling/publish"

    input: Activation
    is_prefill: bool = False  # Logits of 16 bits lie in panels.

    @property
    def layout(self) -> Layout | None:
        return "panels" if self.is_prefill else "row_major"

    def named_operands(self) -> NamedOperands:
        return {"input": self.input, "candidates": self.output}

    def tiles(self, rows: int, workers: int) -> list[Region]:
        return row_bands(rows, self.output.width, workers)

    def regions_read(self, tile: Region) -> list[tuple[Activation, Region]]:
        return [(self.input, tile._replace(row=0, rows=MAX_PREFILL_TOKENS))]

    def buffer_bytes(self, output: Activation, rows: int, workers: int) -> int:
        return rows * row_stride(1) * CANDIDATE_BYTES

    def settings(self, rows: int, workers: int) -> Settings:
        return PublishSettings(
            width=self.output.width, in_panels=self.is_prefill, float_logits=self.input.element == "fp32"
        )

    def evaluate(self, values: Values, feeds: Mapping[str, Array]) -> Array:
        return values[self.input]


@dataclass(frozen=True)
class Rearm(Operator):
    """Marks the polled values as unwritten again, once its input is ready. It has no result."""

    kernel = "Rearm"
    header = "common/polling"
    pooled = True
    beside_next = True

    input: Activation
    values: tuple[Activation, ...]

    def named_operands(self) -> NamedOperands:
        return {"input": self.input}

    def regions_written(self, tile: Region) -> list[tuple[Activation, Region]]:
        return [(value, WHOLE) for value in self.values]

    def tiles(self, rows: int, workers: int) -> list[Region]:
        return [Region(0, rows, 0, 1)] * max(workers - 1, 1)

    def settings(self, rows: int, workers: int) -> Settings:
        return RearmSettings(tasks=len(self.tiles(rows, workers)))

    def evaluate(self, values: Values, feeds: Mapping[str, Array]) -> Array:
        return np.empty(0)


@dataclass(frozen=True)
class Sample(Operator):
    """Checks each row of the head's logits, and picks its token. It evaluates to the logits."""

    kernel = "Sample"
    header = "sampling/sample"
    pooled = True

    input: Activation
    is_published: bool = False  # The logits come from a Publish rather than a linear.

    @property
    def layout(self) -> Layout | None:
        return None

    def named_operands(self) -> NamedOperands:
        return {"candidates": self.input}

    def tiles(self, rows: int, workers: int) -> list[Region]:
        return [Region(0, rows, 0, self.output.width)] * min(rows, workers)

    def settings(self, rows: int, workers: int) -> Settings:
        tiles = 1 if self.is_published else len(split_columns(self.input.width, GROUP_ROWS, workers))
        return SampleSettings(tiles=tiles, workers=workers, tiles_sample=not self.is_published)

    def evaluate(self, values: Values, feeds: Mapping[str, Array]) -> Array:
        return values[self.input]
