"""Defines a prefill step's attention: the KV append, attention from the cache, and the merge of split-KV."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from mpkc.ir.operator import NamedOperands, Settings, StateAccess, Values
from mpkc.ir.regions import Region
from mpkc.ir.values import Activation
from mpkc.ops.attention import Attention, KvCacheSettings, QkNormSettings, cached_kv, new_kv
from mpkc.ops.prefill_rows import PrefillOperator, row_tiles
from mpkc.support.arrays import Array

PARTIAL_HEADER_FLOATS = 32


@dataclass(frozen=True)
class AppendSettings(Settings):
    cache: KvCacheSettings
    qk_norm: QkNormSettings

    @staticmethod
    def of(attention: Attention) -> "AppendSettings":
        return AppendSettings(attention.cache_settings(), attention.norm_settings())


@dataclass(frozen=True)
class PrefillAttentionSettings(Settings):
    cache: KvCacheSettings
    head_tasks: int  # This many tasks divide the work of one KV head.
    scale: float


@dataclass(frozen=True)
class Append(PrefillOperator):
    """Stores an attention's new keys and values. Its output is the rotated queries, each padded to 16 dimensions."""

    kernel = "Append"
    header = "attention/append"

    attention: Attention

    def named_operands(self) -> NamedOperands:
        return self.attention.append_operands(self.attention.cache, self.output)

    def tiles(self, rows: int, workers: int) -> list[Region]:
        heads = self.attention.kv_heads
        width, bands = self.output.width // heads, row_tiles(rows, workers // heads)
        return [Region(*band, head * width, width) for head in range(heads) for band in bands]

    def regions_read(self, tile: Region) -> list[tuple[Activation, Region]]:
        segment = self.attention.segment
        column = tile.column // tile.columns * segment
        return [(self.attention.projections[0], tile._replace(column=column, columns=segment))]

    def state_accesses(self, tile: Region) -> list[StateAccess]:
        return [StateAccess(self.attention.cache, new_kv(tile, tile.column // tile.columns), writes=True)]

    def settings(self, rows: int, workers: int) -> Settings:
        return AppendSettings.of(self.attention)

    def evaluate(self, values: Values, feeds: Mapping[str, Array]) -> Array:
        queries = self.attention.rotated(values)[0]
        padding = self.attention.padded_dim - self.attention.head_dim
        return np.pad(queries, [(0, 0), (0, 0), (0, 0), (0, padding)]).reshape(len(queries), -1)

    def __str__(self) -> str:
        return f"{self.output}[{self.output.width}] = append(for {self.attention.output})"


@dataclass(frozen=True, kw_only=True)
class PrefillAttention(PrefillOperator, Attention):
    """Reads only its `queries`, and the cache. The tasks of a KV head divide its work by the size of each request.

    Where several tasks share the keys of a query, they leave partial results for a MergeAttention.
    """

    kernel = "PrefillAttention"
    header = "attention/prefill_attention"

    queries: Activation
    partials: Activation  # Its regions have a column for each KV head.

    def named_operands(self) -> NamedOperands:
        return {
            "cache": self.cache,
            "queries": self.queries,
            "output": self.output,
            "partials": self.partials,
            **self.score_operands(),
        }

    def side_outputs(self) -> list[Activation]:
        return [self.partials]

    def buffer_bytes(self, output: Activation, rows: int, workers: int) -> int:
        if output != self.partials:
            return super().buffer_bytes(output, rows, workers)
        # A task has up to two partial results for a block of queries; see prefill_split_kv.cuh.
        block_queries = 64 if self.padded_dim > 128 else 128
        floats = PARTIAL_HEADER_FLOATS + block_queries * (self.padded_dim + 8)
        return self.kv_heads * self._head_tasks(workers) * 2 * floats * 4

    def _head_tasks(self, workers: int) -> int:
        return max(workers // self.kv_heads, 1)

    def tiles(self, rows: int, workers: int) -> list[Region]:
        width = self.group * self.head_dim
        return [
            Region(0, rows, head * width, width)
            for head in range(self.kv_heads)
            for _ in range(self._head_tasks(workers))
        ]

    def partials_of(self, tile: Region) -> tuple[Activation, Region]:
        return self.partials, tile._replace(column=tile.column // tile.columns, columns=1)

    def regions_read(self, tile: Region) -> list[tuple[Activation, Region]]:
        width = self.group * self.padded_dim
        return [(self.queries, tile._replace(column=tile.column // tile.columns * width, columns=width))]

    def regions_written(self, tile: Region) -> list[tuple[Activation, Region]]:
        return [(self.output, tile), self.partials_of(tile)]

    def state_accesses(self, tile: Region) -> list[StateAccess]:
        kv_head = tile.column // tile.columns
        return [
            StateAccess(self.cache, cached_kv(kv_head), writes=False, is_early=True),
            StateAccess(self.cache, new_kv(tile, kv_head), writes=False),
        ]

    def settings(self, rows: int, workers: int) -> Settings:
        return PrefillAttentionSettings(self.cache_settings(), head_tasks=self._head_tasks(workers), scale=self.scale)


@dataclass(frozen=True)
class MergeAttention(PrefillOperator):
    """Completes its attention's output in place, from the partial results. It has no result of its own."""

    kernel = "MergeAttention"
    header = "attention/merge"
    pooled = True

    attention: PrefillAttention

    def named_operands(self) -> NamedOperands:
        return {"partials": self.attention.partials, "output": self.attention.output, "sinks": self.attention.sinks}

    def tiles(self, rows: int, workers: int) -> list[Region]:
        return self.attention.tiles(rows, workers)

    def regions_read(self, tile: Region) -> list[tuple[Activation, Region]]:
        return [self.attention.partials_of(tile)]

    def regions_written(self, tile: Region) -> list[tuple[Activation, Region]]:
        return [(self.attention.output, tile)]

    def settings(self, rows: int, workers: int) -> Settings:
        return self.attention.settings(rows, workers)

    def evaluate(self, values: Values, feeds: Mapping[str, Array]) -> Array:
        return np.empty(0)

    def __str__(self) -> str:
        return f"merge_attention({self.attention.partials}, into {self.attention.output})"
