"""Defines the operators of prefill steps, where a request has many tokens and the matmuls are compute-bound."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from mpkc._runtime import MAX_WIDE_ROWS, PANEL_ROWS
from mpkc.ir.operator import EpilogueSettings, NamedOperands, Operator, Settings, StateAccess, Values
from mpkc.ir.regions import Region
from mpkc.ir.values import Activation, Layout
from mpkc.ops.attention import Attention, KvCacheSettings, QkNormSettings, all_kv, new_kv
from mpkc.ops.elementwise import Elementwise
from mpkc.ops.linear import GROUP_ROWS, GemmSettings, Linear
from mpkc.ops.norm import Norm
from mpkc.ops.tiling import split_columns
from mpkc.ops.tokens import Embed
from mpkc.support.arrays import Array, ceil_div

PIECE_COLUMNS = 8  # A thread moves this many columns at once.
MIN_ROWS = 8  # A task has at least a row for each warp.
MIN_GROUPS = 4  # A linear's tile has at least this many groups of weight rows.
SHORT_PASS_GROUPS, PASS_GROUPS = 16, 32  # A pass gives each warp two groups, once or twice.


def _row_tiles(rows: int, max_tiles: int) -> list[tuple[int, int]]:
    """Returns (first, count) of each tile. The count is a power of two, so that no tile straddles two panels."""
    count = max(1 << (ceil_div(rows, max(max_tiles, 1)) - 1).bit_length(), MIN_ROWS)
    return [(first, count) for first in range(0, rows, count)]


@dataclass(frozen=True)
class GatherSettings(Settings):
    width: int


@dataclass(frozen=True)
class PrefillLinearSettings(Settings):
    epilogue: EpilogueSettings
    gemm: GemmSettings
    is_head: bool  # The head stores logits where their requests say.
    float_output: bool


@dataclass(frozen=True)
class AppendSettings(Settings):
    cache: KvCacheSettings
    qk_norm: QkNormSettings


@dataclass(frozen=True)
class PrefillAttentionSettings(Settings):
    cache: KvCacheSettings
    head_tasks: int  # This many tasks divide the queries of one KV head.
    scale: float


@dataclass(frozen=True)
class Wide(Operator):
    """Its output lies in panels, as abi/layout.h says. By default, a task takes some whole rows."""

    @classmethod
    def of(cls, operator: Operator, **changes: Any) -> Self:
        return cls(**{field.name: getattr(operator, field.name) for field in fields(operator)} | changes)

    @property
    def layout(self) -> Layout | None:
        return "panels"

    def tiles(self, rows: int, workers: int) -> list[Region]:
        return [Region(first, count, 0, self.output.width) for first, count in _row_tiles(rows, workers)]

    def output_row_bytes(self, workers: int) -> int:
        return self.output.row_bytes(in_panels=True)


@dataclass(frozen=True)
class WideEmbed(Wide, Embed):
    kernel = "PrefillEmbed"


@dataclass(frozen=True)
class WideNorm(Wide, Norm):
    kernel = "PrefillNorm"
    header = "rowwise/prefill_rows"


@dataclass(frozen=True)
class WideElementwise(Wide, Elementwise):
    kernel = "PrefillElementwise"
    header = "rowwise/prefill_rows"


@dataclass(frozen=True)
class Gather(Wide):
    """Moves the tokens that need logits to the front, so that the head skips the others. It evaluates to its input."""

    kernel = "Gather"
    header = "rowwise/prefill_rows"

    input: Activation

    def named_operands(self) -> NamedOperands:
        return {"input": self.input, "output": self.output}

    def regions_read(self, tile: Region) -> list[tuple[Activation, Region]]:
        return [(self.input, tile._replace(row=0, rows=MAX_WIDE_ROWS))]

    def settings(self, rows: int, workers: int) -> Settings:
        return GatherSettings(width=self.output.width)

    def evaluate(self, values: Values, feeds: Mapping[str, Array]) -> Array:
        return values[self.input]


@dataclass(frozen=True)
class WideLinear(Wide, Linear):
    """This linear has no norm. As the head, it stores logits where requests say, and its output only orders tasks."""

    kernel = "PrefillLinear"
    header = "gemm/prefill_linear"

    def tiles(self, rows: int, workers: int) -> list[Region]:
        # The head mostly has a few rows, so only its columns are cut.
        bands = [(0, rows)] if self.argmax else _row_tiles(rows, min(rows // PANEL_ROWS, workers))
        segment = self.output.width // self.segments
        granule = max(PIECE_COLUMNS, MIN_GROUPS * GROUP_ROWS // len(self.matrices))
        cuts = split_columns(segment, granule, max(workers // (len(bands) * self.segments), 1))
        # Tasks that read the same weights are neighbours, and so run at the same time.
        return [
            Region(*band, i * segment + first, count)
            for i in range(self.segments)
            for first, count in cuts
            for band in bands
        ]

    def output_row_bytes(self, workers: int) -> int:
        return 2 * PIECE_COLUMNS if self.argmax else super().output_row_bytes(workers)

    def settings(self, rows: int, workers: int) -> Settings:
        return PrefillLinearSettings(
            self.epilogue_settings(),
            self.gemm_settings(PASS_GROUPS),
            is_head=self.argmax,
            float_output=self.output.element == "fp32",
        )

    def fault(self) -> str | None:
        return "it has a norm" if self.norm else super().fault()


@dataclass(frozen=True)
class Append(Wide):
    """Stores an attention's new keys and values. Its output is the rotated queries, each padded to 16 dimensions."""

    kernel = "Append"
    header = "attention/append"

    attention: Attention

    def named_operands(self) -> NamedOperands:
        return self.attention.append_operands(self.attention.cache, self.output)

    def tiles(self, rows: int, workers: int) -> list[Region]:
        heads = self.attention.kv_heads
        width, bands = self.output.width // heads, _row_tiles(rows, workers // heads)
        return [Region(*band, head * width, width) for head in range(heads) for band in bands]

    def regions_read(self, tile: Region) -> list[tuple[Activation, Region]]:
        segment = self.attention.segment
        column = tile.column // tile.columns * segment
        return [(self.attention.projections[0], tile._replace(column=column, columns=segment))]

    def state_accesses(self, tile: Region) -> list[StateAccess]:
        return [StateAccess(self.attention.cache, new_kv(tile, tile.column // tile.columns), writes=True)]

    def settings(self, rows: int, workers: int) -> Settings:
        return AppendSettings(self.attention.cache_settings(), self.attention.norm_settings())

    def evaluate(self, values: Values, feeds: Mapping[str, Array]) -> Array:
        queries = self.attention.rotated(values)[0]
        padding = self.attention.padded_dim - self.attention.head_dim
        return np.pad(queries, [(0, 0), (0, 0), (0, 0), (0, padding)]).reshape(len(queries), -1)

    def __str__(self) -> str:
        return f"{self.output}[{self.output.width}] = append(for {self.attention.output})"


@dataclass(frozen=True)
class WideAttention(Wide, Attention):
    """Reads only its `queries`, and the cache. The tasks of a KV head share the step's blocks of queries."""

    kernel = "PrefillAttention"
    header = "attention/prefill_attention"
    loader_awaits_inputs = True

    queries: Activation | None = None

    def named_operands(self) -> NamedOperands:
        return {"cache": self.cache, "queries": self.queries, "output": self.output, "slopes": self.slopes}

    def _head_tasks(self, workers: int) -> int:
        return max(workers // self.kv_heads, 1)

    def tiles(self, rows: int, workers: int) -> list[Region]:
        width = self.group * self.head_dim
        return [
            Region(0, rows, head * width, width)
            for head in range(self.kv_heads)
            for _ in range(self._head_tasks(workers))
        ]

    def regions_read(self, tile: Region) -> list[tuple[Activation, Region]]:
        width = self.group * self.padded_dim
        return [
            (value, tile._replace(column=tile.column // tile.columns * width, columns=width)) for value in self.inputs()
        ]

    def state_accesses(self, tile: Region) -> list[StateAccess]:
        return [StateAccess(self.cache, all_kv(tile.column // tile.columns), writes=False, by="loader")]

    def settings(self, rows: int, workers: int) -> Settings:
        return PrefillAttentionSettings(self.cache_settings(), head_tasks=self._head_tasks(workers), scale=self.scale)
