"""Defines what a prefill step's matmuls do with their products: a formula, the start of a norm, or the KV append."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from mpkc.ir.operator import EpilogueSettings, FormulaOperator, NamedOperands, Settings, StateAccess
from mpkc.ir.regions import Region
from mpkc.ir.values import Activation, Constant
from mpkc.ops.attention import Attention, new_kv
from mpkc.ops.norm import InputNorm
from mpkc.ops.prefill_attention import AppendSettings
from mpkc.ops.prefill_rows import PrefillOperator
from mpkc.ops.tiling import grid_tiles
from mpkc.support.arrays import ceil_div

TILE_WEIGHT_ROWS = 128
SWEEP_OUTPUTS = 2048  # In a sweep, each compute thread has 8 outputs.


@dataclass(frozen=True)
class CarriedNorm:
    """An RMSNorm between two matmuls needs no pass of its own.

    The first stores its output times the norm weight, and sums of its squares. The second reads the former, and divides
    its products by the RMS.
    """

    norm: InputNorm
    scaled: Activation
    squares: Activation
    square_columns: int  # A sum covers this many columns.

    @staticmethod
    def of(source: Activation, norm: InputNorm, square_columns: int) -> "CarriedNorm":
        squares = Activation(f"{source.name}.squares", ceil_div(source.width, square_columns), element="fp32")
        return CarriedNorm(norm, Activation(f"{source.name}.scaled", source.width), squares, square_columns)

    def __str__(self) -> str:
        return f"{self.norm} as {self.scaled} {self.squares}"


class HeadColumns(NamedTuple):
    kv_head: int
    first: int
    columns: int


@dataclass(frozen=True)
class CarriedAppend:
    """A QKV projection can do the work of an Append. It then stores the rotated queries in place of its output."""

    attention: Attention
    queries: Activation

    @staticmethod
    def suits(attention: Attention) -> bool:
        """A tile must hold whole heads, and RoPE must mix whole pieces of 8 dimensions; see qkv_epilogue.cuh."""
        dim, pairing = attention.head_dim, attention.pairing
        is_whole = dim == attention.padded_dim and TILE_WEIGHT_ROWS % dim == 0
        return is_whole and pairing.dims % (8 if pairing.interleaved else 16) == 0

    def overlaps(self, tile: Region, start: int, count: int) -> Iterator[HeadColumns]:
        """Yields what a tile has of those columns of each KV head's segment, counted from `start`."""
        segment, end = self.attention.segment, tile.column + tile.columns
        for kv_head in range(tile.column // segment, ceil_div(end, segment)):
            origin = kv_head * segment + start
            first = max(tile.column - origin, 0)
            if first < (last := min(end - origin, count)):
                yield HeadColumns(kv_head, first, last - first)

    def __str__(self) -> str:
        return f"{self.queries} for {self.attention.output}"


@dataclass(frozen=True)
class ResultSettings(Settings):
    epilogue: EpilogueSettings
    is_head: bool  # The head stores logits where their requests say.
    float_output: bool
    output_in_panels: bool
    input_squares: int  # The input's norm has this many sums of squares, or 0 if it has none to finish.
    square_columns: int  # This is that of the norm that it starts, or 0 if it starts none.
    next_epsilon: float
    appends: bool
    append: AppendSettings | None


@dataclass(frozen=True, kw_only=True)
class MatmulEnd(PrefillOperator, FormulaOperator):
    """Its tasks hold a matmul's complete products, and pass them to one of the epilogues of prefill_epilogue.cuh."""

    finishes: CarriedNorm | None = None
    starts: CarriedNorm | None = None
    appends: CarriedAppend | None = None

    @property
    def column_granule(self) -> int:
        """Its tiles begin at multiples of this."""
        return TILE_WEIGHT_ROWS

    def sweep_tiles(self, rows: int, workers: int) -> list[Region]:
        """Returns the tiles of an operator that loads its products rather than computes them."""
        columns = self.column_granule
        return grid_tiles(rows, SWEEP_OUTPUTS // columns, self.output.width, columns, workers)

    def result_operands(self) -> NamedOperands:
        """What a kernel doesn't use takes no place among its operands."""
        starts, attention = self.starts, self.appends.attention if self.appends else None
        norm_weights = attention.norm_weights() if attention else []
        return {
            "output": self.appends.queries if self.appends else self.output,
            "epilogue_operands": self.formula_operands(),
            "squares": [self.finishes.squares] if self.finishes else [],
            "next_input": [starts.scaled] if starts else [],
            "next_squares": [starts.squares] if starts else [],
            "next_norm_weight": [starts.norm.gain] if starts else [],
            "cache": [attention.cache] if attention else [],
            "rotary_table": [attention.table] if attention else [],
            "query_norm_weight": norm_weights[:1],
            "key_norm_weight": norm_weights[1:],
        }

    def result_settings(self, is_head: bool = False) -> ResultSettings:
        return ResultSettings(
            self.epilogue_settings(),
            is_head=is_head,
            float_output=self.output.element == "fp32",
            output_in_panels=self.output.layout == "panels",
            input_squares=self.finishes.squares.width if self.finishes else 0,
            square_columns=self.starts.square_columns if self.starts else 0,
            next_epsilon=self.starts.norm.epsilon if self.starts else 0,
            appends=bool(self.appends),
            append=AppendSettings.of(self.appends.attention) if self.appends else None,
        )

    def side_outputs(self) -> list[Activation]:
        if self.appends:
            return [self.appends.queries]
        return [self.starts.scaled, self.starts.squares] if self.starts else []

    def regions_written(self, tile: Region) -> list[tuple[Activation, Region]]:
        if self.appends:
            width = self.appends.attention.group * self.appends.attention.head_dim
            return [
                (self.appends.queries, tile._replace(column=kv_head * width + first, columns=count))
                for kv_head, first, count in self.appends.overlaps(tile, 0, width)
            ]
        if not self.starts:
            return [(self.output, tile)]
        step = self.starts.square_columns
        squares = tile._replace(column=tile.column // step, columns=ceil_div(tile.columns, step))
        return [(self.output, tile), (self.starts.scaled, tile), (self.starts.squares, squares)]

    def state_accesses(self, tile: Region) -> list[StateAccess]:
        if not self.appends:
            return []
        attention = self.appends.attention
        parts = self.appends.overlaps(tile, attention.group * attention.head_dim, 2 * attention.head_dim)
        return [StateAccess(attention.cache, new_kv(tile, *part), writes=True) for part in parts]

    def norm_weights(self) -> list[Constant]:
        return super().norm_weights() + ([self.starts.norm.gain] if self.starts else [])

    def traits(self) -> list[str]:
        carried = {"starts the next RMSNorm": self.starts, "rotates Q and K and appends the KV": self.appends}
        return super().traits() + [trait for trait, holds in carried.items() if holds]
