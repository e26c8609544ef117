"""Defines attention over a KV cache that has a row for each position: in float32, or for large heads.

As in prefill, one operator appends the keys and values, and the next reads them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from mpkc._runtime import KV_PAGE_POSITIONS
from mpkc.ir.operator import NamedOperands, Operator, Settings, StateAccess, Values
from mpkc.ir.regions import Region
from mpkc.ir.values import ELEMENT_BYTES, Activation, Cache, Constant, Layout, Workspace
from mpkc.ops.attention import Attention, KvCacheSettings, QkNormSettings, all_kv, new_kv
from mpkc.ops.generated import WARPS
from mpkc.ops.large_attention import LargeAttention
from mpkc.ops.tiling import row_bands, split_columns
from mpkc.support.arrays import Array, ceil_div, round_up

BLOCK_QUERIES = 16


@dataclass(frozen=True)
class RowCacheSettings(Settings):
    cache: KvCacheSettings
    qk_norm: QkNormSettings
    scale: float
    value_dim: int
    is_latent: bool  # A value is the front of its key, and the queries and keys come in two parts.
    is_packed: bool  # Q, K and V come as one activation.
    in_panels: bool
    head_tasks: int = 0  # This many tasks divide the work of one KV head.


@dataclass(frozen=True)
class _RowCacheOperator(Operator):
    attention: Attention
    is_prefill: bool = field(default=False, kw_only=True)

    @property
    def layout(self) -> Layout | None:
        return "panels" if self.is_prefill else "row_major"

    @property
    def is_latent(self) -> bool:
        return isinstance(self.attention, LargeAttention) and self.attention.is_latent

    @property
    def cache(self) -> Cache:
        """RowCache in row_cache.cuh must agree."""
        attention, element = self.attention, self.output.element
        dims = [attention.head_dim] if self.is_latent else [attention.head_dim, attention.value_dim]
        row_bytes = sum(round_up(dim, 1 if element == "fp32" else 32) for dim in dims) * ELEMENT_BYTES[element]
        page_bytes = attention.kv_heads * KV_PAGE_POSITIONS * row_bytes
        return Cache(attention.output.name, page_bytes, attention.output.model, attention.window)

    def tiles(self, rows: int, workers: int) -> list[Region]:
        heads = self.attention.kv_heads
        bands = row_bands(rows, self.output.width // heads, max(workers // heads, 1))
        return [band._replace(column=head * band.columns) for head in range(heads) for band in bands]

    def settings(self, rows: int, workers: int, head_tasks: int = 0) -> Settings:
        attention = self.attention
        return RowCacheSettings(
            attention.cache_settings(),
            attention.norm_settings(),
            attention.scale,
            attention.value_dim,
            is_latent=self.is_latent,
            is_packed=len(attention.projections) == 1,
            in_panels=self.is_prefill,
            head_tasks=head_tasks,
        )

    def __str__(self) -> str:
        return f"{self.output}[{self.output.width}] = {self.kind}(for {self.attention})"


@dataclass(frozen=True)
class ExactAppend(_RowCacheOperator):
    """Appends the new keys and values to the cache. Its output is the rotated queries."""

    kernel = "RowAppend"
    header = "attention/row_cache"

    @staticmethod
    def queries_of(attention: Attention) -> Activation:
        width = attention.kv_heads * attention.group * attention.head_dim
        return Activation(f"{attention.output.name}.queries", width, element=attention.output.element)

    def named_operands(self) -> NamedOperands:
        return self.attention.append_operands(self.cache, self.output)

    def tiles(self, rows: int, workers: int) -> list[Region]:
        """A warp waits for L2 for each of its vectors, so with few tokens several tasks share a KV head's queries."""
        bands, attention = super().tiles(rows, workers), self.attention
        vectors = attention.group + (1 if self.is_latent else 2)
        parts = max(min(ceil_div(vectors, WARPS), workers // len(bands)), 1)
        cuts = split_columns(bands[0].columns, attention.head_dim, parts)
        return [band._replace(column=band.column + first, columns=count) for band in bands for first, count in cuts]

    def state_accesses(self, tile: Region) -> list[StateAccess]:
        heads_up_to_end, rest = divmod(tile.column + tile.columns, self.output.width // self.attention.kv_heads)
        return [] if rest else [StateAccess(self.cache, new_kv(tile, heads_up_to_end - 1), writes=True)]

    def norm_weights(self) -> list[Constant]:
        return self.attention.norm_weights()

    def evaluate(self, values: Values, feeds: Mapping[str, Array]) -> Array:
        return self.attention.rotated(values)[0].reshape(-1, self.output.width)


@dataclass(frozen=True)
class LargeAppend(ExactAppend):
    """Does the same in 16 bits."""


@dataclass(frozen=True)
class ExactAttention(_RowCacheOperator):
    kernel = "ExactAttention"
    header = "attention/exact_attention"

    queries: Activation

    def named_operands(self) -> NamedOperands:
        return {"cache": self.cache, "queries": self.queries, "output": self.output, **self.attention.score_operands()}

    def regions_read(self, tile: Region) -> list[tuple[Activation, Region]]:
        width = self.queries.width // self.attention.kv_heads
        return [(self.queries, tile._replace(column=tile.column // tile.columns * width, columns=width))]

    def state_accesses(self, tile: Region) -> list[StateAccess]:
        return [StateAccess(self.cache, all_kv(tile.column // tile.columns), writes=False)]

    def evaluate(self, values: Values, feeds: Mapping[str, Array]) -> Array:
        return self.attention.evaluate(values, feeds)


@dataclass(frozen=True)
class LargeHeads(ExactAttention):
    """Attends on the tensor cores. The tasks of a KV head divide its blocks of queries, and their contexts."""

    kernel = "LargeHeads"
    header = "attention/large_heads"
    data_dependent = True
    pooled = True

    head_tasks: int

    def named_operands(self) -> NamedOperands:
        tasks, name = self.attention.kv_heads * self.head_tasks, self.output.name
        partial_floats = BLOCK_QUERIES * (round_up(self.attention.value_dim, 8) + 8)
        return {
            **super().named_operands(),
            "partials": Workspace(name, "activation", tasks * partial_floats * 4),
            "counts": Workspace(name, "counts", tasks * 4),
        }

    def tiles(self, rows: int, workers: int) -> list[Region]:
        heads = self.attention.kv_heads
        width = self.output.width // heads
        return [Region(0, rows, head * width, width) for head in range(heads) for _ in range(self.head_tasks)]

    def settings(self, rows: int, workers: int, head_tasks: int = 0) -> Settings:
        return super().settings(rows, workers, self.head_tasks)

    def traits(self) -> list[str]:
        return self.attention.traits()
