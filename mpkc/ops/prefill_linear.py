"""Defines the linears of prefill steps, where the weights are operand A and the tokens are N.

A tile is 128 weight rows by some tokens, and a round is 128 columns of its K. A task takes whole tiles, or an even
share of all tiles' rounds (stream-K), whose partial sums a second operator adds.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from mpkc._runtime import PANEL_ROWS, UNIT_COLUMNS
from mpkc.ir.operator import NamedOperands, Settings, Values
from mpkc.ir.regions import Region
from mpkc.ir.values import Activation, Layout
from mpkc.ops.linear import FormatSettings, GemmSettings, Linear
from mpkc.ops.prefill_epilogue import TILE_WEIGHT_ROWS, MatmulEnd, ResultSettings
from mpkc.ops.prefill_rows import PrefillOperator
from mpkc.ops.tiling import grid_tiles
from mpkc.support.arrays import Array, ceil_div

MAX_PARTS = 8  # A thread loads all the partial sums of an output together.
HEAD_BYTES = 16


@dataclass(frozen=True)
class PrefillPassSettings(Settings):
    weight_format: FormatSettings
    tile_tokens: int
    is_ragged: bool  # K ends within a round.

    @staticmethod
    def of(gemm: GemmSettings, tile_tokens: int) -> "PrefillPassSettings":
        return PrefillPassSettings(gemm.weight_format, tile_tokens, is_ragged=gemm.k % UNIT_COLUMNS != 0)


@dataclass(frozen=True)
class PrefillLinearSettings(Settings):
    gemm: GemmSettings
    result: ResultSettings


@dataclass(frozen=True)
class StreamKLinearSettings(Settings):
    gemm: GemmSettings
    all_parts: int  # A token has room for this many partial sums of 128 weight rows.


@dataclass(frozen=True)
class StreamKSumSettings(Settings):
    result: ResultSettings
    products: int
    all_parts: int
    rounds: int  # A tile has this many.
    quota: int
    parts: int  # A tile has at most this many partial sums.


def rounds_of(linear: Linear) -> int:
    return ceil_div(linear.matrices[0].columns, UNIT_COLUMNS)


def weight_tiles_of(linear: Linear) -> int:
    return ceil_div(linear.output.width * len(linear.matrices), TILE_WEIGHT_ROWS)


@dataclass(frozen=True, kw_only=True)
class PrefillLinear(MatmulEnd, Linear):
    """Its tasks take whole tiles. As the head, it stores logits where requests say, and its output only orders tasks.

    It has a `norm` only if it finishes a carried one, and then reads that norm's values in place of `input`.
    """

    kernel = "PrefillLinear"
    header = "gemm/prefill_linear"

    tile_tokens: int
    granule: int = TILE_WEIGHT_ROWS  # A task has a multiple of this many weight rows.

    @property
    def operand_b(self) -> Activation:
        return self.finishes.scaled if self.finishes else self.input

    @property
    def column_granule(self) -> int:
        return self.granule // len(self.matrices)

    def layout_of(self, value: Activation) -> Layout | None:
        return "panels" if value == self.operand_b else None if value == self.output else self.layout

    def named_operands(self) -> NamedOperands:
        first, *others = self.matrices if self.borrows else [self.streamed]
        return {"weights": first, "input": self.operand_b, **self.result_operands(), "second_weights": others}

    def whole_inputs(self) -> list[Activation]:
        return [self.operand_b, *([self.finishes.squares] if self.finishes else [])]

    def tiles(self, rows: int, workers: int) -> list[Region]:
        # The head mostly has a few rows, so only its columns are cut.
        band = rows if self.argmax else self.tile_tokens
        return grid_tiles(rows, band, self.output.width, self.column_granule, workers, self.segments)

    def cost(self, tile: Region) -> int:
        return super().cost(tile) * (1 if self.argmax else ceil_div(tile.rows, PANEL_ROWS))

    def buffer_bytes(self, output: Activation, rows: int, workers: int) -> int:
        return HEAD_BYTES if self.argmax else output.size_in_bytes(rows)

    def settings(self, rows: int, workers: int) -> Settings:
        return PrefillLinearSettings(self.gemm_settings(), self.result_settings(is_head=self.argmax))

    def prefill_pass(self) -> Settings | None:
        return PrefillPassSettings.of(self.gemm_settings(), self.tile_tokens)

    def traits(self) -> list[str]:
        return [*super().traits(), f"tiles of {self.tile_tokens} tokens"]

    def fault(self) -> str | None:
        carried = self.finishes.norm if self.finishes else None
        return "it has a norm that no matmul starts" if self.norm != carried else super().fault()


@dataclass(frozen=True, kw_only=True)
class StreamKSum(PrefillLinear):
    """Adds the partial sums of a StreamKLinear in the order of K, and evaluates to the whole linear."""

    kernel = "StreamKSum"

    partial_sums: Activation  # Its regions have a column for each round of each tile.
    quota: int  # Each task of the StreamKLinear has this many rounds.

    @property
    def all_parts(self) -> int:
        return ceil_div(self.partial_sums.width, self.quota) + weight_tiles_of(self)

    def named_operands(self) -> NamedOperands:
        return {"partial_sums": self.partial_sums, **self.result_operands()}

    def whole_inputs(self) -> list[Activation]:
        return [self.partial_sums, *super().whole_inputs()[1:]]

    def tiles(self, rows: int, workers: int) -> list[Region]:
        return self.sweep_tiles(rows, workers)

    def cost(self, tile: Region) -> int:
        return PrefillOperator.cost(self, tile)

    def settings(self, rows: int, workers: int) -> Settings:
        rounds = rounds_of(self)
        starts = range(0, self.partial_sums.width, rounds)
        return StreamKSumSettings(
            self.result_settings(),
            products=len(self.matrices),
            all_parts=self.all_parts,
            rounds=rounds,
            quota=self.quota,
            parts=max((start + rounds - 1) // self.quota - start // self.quota + 1 for start in starts),
        )

    def prefill_pass(self) -> Settings | None:
        return None


@dataclass(frozen=True)
class StreamKLinear(PrefillOperator):
    """Its output is the partial sums for `total`. The step's tokens fit one tile."""

    kernel = "StreamKLinear"
    header = "gemm/prefill_linear"

    total: StreamKSum

    def named_operands(self) -> NamedOperands:
        return {"weights": self.total.streamed, "input": self.total.operand_b, "partial_sums": self.output}

    def tiles(self, rows: int, workers: int) -> list[Region]:
        rounds, quota = self.output.width, self.total.quota
        return [Region(0, rows, first, min(quota, rounds - first)) for first in range(0, rounds, quota)]

    def cost(self, tile: Region) -> int:
        return tile.columns * TILE_WEIGHT_ROWS * UNIT_COLUMNS * 2

    def buffer_bytes(self, output: Activation, rows: int, workers: int) -> int:
        return rows * self.total.all_parts * TILE_WEIGHT_ROWS * 4

    def settings(self, rows: int, workers: int) -> Settings:
        return StreamKLinearSettings(replace(self.total.gemm_settings(), products=1), self.total.all_parts)

    def prefill_pass(self) -> Settings | None:
        return PrefillPassSettings.of(self.total.gemm_settings(), self.total.tile_tokens)

    def evaluate(self, values: Values, feeds: Mapping[str, Array]) -> Array:
        return np.empty(0)

    def traits(self) -> list[str]:
        return [self.total.shape, f"{self.total.quota} rounds a task"]

    def __str__(self) -> str:
        return f"{self.output}[{self.output.width}] = stream_k_linear(for {self.total.output})"
