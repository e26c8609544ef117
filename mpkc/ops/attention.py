"""Defines causal grouped-query attention (GQA) over a paged KV cache, with Q/K norm and rotary embeddings."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from mpkc import _runtime
from mpkc.ir.choices import Choices
from mpkc.ir.operator import NamedOperands, Operator, Settings, StateAccess, Values
from mpkc.ir.regions import Region
from mpkc.ir.values import Activation, Cache, Constant, Workspace, row_stride
from mpkc.ops.norm import InputNorm
from mpkc.support.arrays import Array, ceil_div, round_up

MAX_HEAD_DIM = 256  # A larger head needs LargeAttention.
MAX_KV_SPLITS = 64  # The task that merges the splits of a context reads them all.
PARTIAL_FLOATS = 1088  # This many floats fit a warp's scratch.
HEAD_COLUMNS = 2 * MAX_HEAD_DIM


def cached_kv(kv_head: int) -> Region:
    """In a KV cache's regions a row is a token of the step, and row -1 is all earlier steps.

    Each KV head has HEAD_COLUMNS columns, which begin with the dimensions of its key and then those of its value.
    """
    return Region(-1, 1, kv_head * HEAD_COLUMNS, HEAD_COLUMNS)


def new_kv(tile: Region, kv_head: int, first: int = 0, count: int = HEAD_COLUMNS) -> Region:
    return Region(tile.row, tile.rows, kv_head * HEAD_COLUMNS + first, count)


def all_kv(kv_head: int) -> Region:
    return cached_kv(kv_head)._replace(rows=1 + _runtime.MAX_PREFILL_TOKENS)


def first_keys(positions: Array, window: int, is_chunked: bool) -> Array:
    """Returns the oldest key that the query at each position sees."""
    if is_chunked:
        return np.asarray(positions - positions % window)
    return np.maximum(positions - window + 1, 0) if window else np.zeros_like(positions)


@dataclass(frozen=True)
class Pairing:
    """Says which of a head's first `dims` dimensions rotate together: neighbours, or those half of `dims` apart."""

    dims: int = 0
    interleaved: bool = False

    def partners(self) -> Array:
        dims = np.arange(self.dims)
        return dims ^ 1 if self.interleaved else np.roll(dims, self.dims // 2)

    def rotate(self, x: Array, table: Array) -> Array:
        """`table` has the factors of a dimension itself, then those of its partner."""
        rotated = x[..., : self.dims] * table[..., : self.dims] + x[..., self.partners()] * table[..., self.dims :]
        return np.concatenate([rotated, x[..., self.dims :]], -1)

    def __str__(self) -> str:
        return f"{self.dims} {'interleaved' if self.interleaved else 'halves'}"


@dataclass(frozen=True)
class KvCacheSettings(Settings):
    """All kernels that read or write the KV cache share these settings."""

    head_dim: int
    kv_heads: int
    gqa_ratio: int  # Each KV head has this many query heads.
    window: int
    is_chunked: bool
    is_two_way: bool
    rotary_dims: int
    interleaved: bool
    soft_cap: float
    has_slopes: bool
    has_sinks: bool
    has_query_scales: bool


@dataclass(frozen=True)
class QkNormSettings(Settings):
    norm: bool  # Queries and keys pass through an RMSNorm.
    epsilon: float


@dataclass(frozen=True)
class DecodeAttentionSettings(Settings):
    cache: KvCacheSettings
    qk_norm: QkNormSettings
    heads: int  # A task has this many query heads.
    tokens: int  # It attends for this many tokens of a request at once.
    is_one_token: bool  # The step has only one token.
    kv_splits: int  # This many tasks divide the contexts of those heads.
    min_spans: int
    scale: float
    polls: bool


@dataclass(frozen=True)
class Attention(Operator):
    """Computes a decode step's attention. The tasks of a group of heads divide the contexts among them (split-KV)."""

    kernel = "DecodeAttention"
    header = "attention/decode_attention"
    data_dependent = True
    pooled = True

    # These are Q, K and V, or one activation in the form that the task needs: a segment of Q, K and V for each KV head.
    projections: tuple[Activation, ...]
    kv_heads: int
    head_dim: int
    scale: float
    pairing: Pairing
    table: Constant | None = None  # The rotary table has a row for each position.
    norms: tuple[InputNorm, ...] = ()  # These apply to the queries and the keys.
    window: int = 0  # A query sees this many positions, its own included; 0 means all.
    is_chunked: bool = False  # The window doesn't slide: it starts at the last multiple of its size.
    is_two_way: bool = False  # A query also sees its request's later tokens of the step, which has a token table.
    cap: float = 0.0  # Scaled scores get this tanh soft cap, unless it is 0.
    slopes: Constant | None = None  # A head's scores lose its slope with each position of distance (ALiBi).
    sinks: Constant | None = None  # Each head has this score for one more key, which has no value.
    query_scales: Constant | None = None  # Each position has a further factor for its queries.
    polls: bool = False
    least_spans: int = Choices.attention_spans

    @property
    def value_dim(self) -> int:
        return self.head_dim

    @property
    def group(self) -> int:
        return self.output.width // (self.kv_heads * self.value_dim)

    @property
    def segment(self) -> int:
        return row_stride((self.group + 2) * self.head_dim)

    @property
    def padded_dim(self) -> int:
        return round_up(self.head_dim, 16)

    @property
    def _max_queries(self) -> int:
        return min(8, PARTIAL_FLOATS // (self.padded_dim + 8))

    @property
    def _heads_a_task(self) -> int:
        # Heads that share a task share its loads of the cache.
        return ceil_div(self.group, ceil_div(self.group, self._max_queries))

    @property
    def cache(self) -> Cache:
        page_bytes = self.kv_heads * _runtime.KV_PAGE_POSITIONS * 2 * self.padded_dim * 2
        return Cache(self.output.name, page_bytes, self.output.model, self.window)

    def _kv_splits(self, workers: int) -> int:
        return max(min(workers // self._head_tiles, MAX_KV_SPLITS), 1)

    @property
    def _head_tiles(self) -> int:
        return self.kv_heads * ceil_div(self.group, self._heads_a_task)

    def named_operands(self) -> NamedOperands:
        parts = self._head_tiles * (MAX_KV_SPLITS + _runtime.MAX_ROWS)
        partials = Workspace(self.output.name, "activation", parts * self._max_queries * (self.padded_dim + 8) * 4)
        counts = Workspace(self.output.name, "counts", self._head_tiles * _runtime.MAX_ROWS * 4)
        query_norm, key_norm = self.norm_weights() or (None, None)
        return {
            "cache": self.cache,
            "input": self.projections,
            "output": self.output,
            "rotary_table": self.table,
            "query_norm_weight": query_norm,
            "key_norm_weight": key_norm,
            # There is no task until `pack_qkv` has joined the projections.
            **({"partials": partials, "counts": counts} if len(self.projections) == 1 else {}),
            **self.score_operands(),
        }

    def score_operands(self) -> NamedOperands:
        return {"slopes": self.slopes, "sinks": self.sinks, "query_scales": self.query_scales}

    def append_operands(self, cache: Cache, queries: Activation) -> NamedOperands:
        """Returns the operands of a separate operator that appends this attention's keys and values to `cache`."""
        return {
            "cache": cache,
            "input": self.projections,
            "output": queries,
            "rotary_table": self.table,
            "query_norm_weight": self.norm_weights()[:1],
            "key_norm_weight": self.norm_weights()[1:],
        }

    def polled_inputs(self) -> list[Activation]:
        return self.inputs() if self.polls else []

    def norm_weights(self) -> list[Constant]:
        return [norm.gain for norm in self.norms]

    def tiles(self, rows: int, workers: int) -> list[Region]:
        step, dim = self._heads_a_task, self.head_dim
        return [
            Region(0, rows, (kv_head * self.group + head) * dim, min(step, self.group - head) * dim)
            for kv_head in range(self.kv_heads)
            for head in range(0, self.group, step)
            for _ in range(self._kv_splits(workers))
        ]

    def regions_read(self, tile: Region) -> list[tuple[Activation, Region]]:
        (packed,) = self.projections
        kv_head = tile.column // (self.group * self.head_dim)
        return [(packed, tile._replace(column=kv_head * self.segment, columns=self.segment))]

    def state_accesses(self, tile: Region) -> list[StateAccess]:
        kv_head, first_head = divmod(tile.column // self.head_dim, self.group)
        # The step's own keys and values reach a task through shared memory, so the loader need not wait for them.
        accesses = [StateAccess(self.cache, cached_kv(kv_head), writes=False, is_early=True)]
        if first_head == 0:
            accesses.append(StateAccess(self.cache, new_kv(tile, kv_head), writes=True))
        return accesses

    def cache_settings(self) -> KvCacheSettings:
        return KvCacheSettings(
            head_dim=self.head_dim,
            kv_heads=self.kv_heads,
            gqa_ratio=self.group,
            window=self.window,
            is_chunked=self.is_chunked,
            is_two_way=self.is_two_way,
            rotary_dims=self.pairing.dims,
            interleaved=self.pairing.interleaved,
            soft_cap=self.cap,
            has_slopes=self.slopes is not None,
            has_sinks=self.sinks is not None,
            has_query_scales=self.query_scales is not None,
        )

    def norm_settings(self) -> QkNormSettings:
        return QkNormSettings(norm=bool(self.norms), epsilon=self.norms[0].epsilon if self.norms else 0.0)

    def settings(self, rows: int, workers: int) -> Settings:
        return DecodeAttentionSettings(
            self.cache_settings(),
            self.norm_settings(),
            heads=self._heads_a_task,
            tokens=1 if rows == 1 else self._max_queries // self._heads_a_task,
            is_one_token=rows == 1,
            kv_splits=self._kv_splits(workers),
            min_spans=self.least_spans,
            scale=self.scale,
            polls=self.polls,
        )

    def vectors(self, values: Values) -> tuple[Array, Array, Array]:
        """Returns the queries, keys and values as they come in: [position, KV head, the group or 1, size]."""
        length = len(values[self.projections[0]])
        joined = np.concatenate([values[value].reshape(length, self.kv_heads, -1) for value in self.projections], -1)
        heads = joined[..., : (self.group + 2) * self.head_dim].reshape(length, self.kv_heads, -1, self.head_dim)
        return heads[:, :, :-2], heads[:, :, -2:-1], heads[:, :, -1:]

    def rotated(self, values: Values) -> tuple[Array, Array, Array]:
        """Returns queries [position, KV head, group, size], and keys and values [position, KV head, size]."""
        query, key, value = self.vectors(values)
        if self.norms:
            query, key = self.norms[0].apply(query), self.norms[1].apply(key)
        if self.table:
            table = self.table.read()[: len(query), None, None]
            query, key = self.pairing.rotate(query, table), self.pairing.rotate(key, table)
        return query, key[:, :, 0], value[:, :, 0]

    def traits(self) -> list[str]:
        traits = {
            f"{self.group * self.kv_heads} heads of {self.head_dim} on {self.kv_heads} KV heads": True,
            "norms of Q and K": self.norms,
            f"rotary on {self.pairing.dims}": self.pairing.dims,
            f"{'chunks of' if self.is_chunked else 'window'} {self.window}": self.window,
            f"scores capped at {self.cap:g}": self.cap,
            "ALiBi": self.slopes,
            "sinks": self.sinks,
            "a scale for each position": self.query_scales,
        }
        return [trait for trait, holds in traits.items() if holds]

    def evaluate(self, values: Values, feeds: Mapping[str, Array]) -> Array:
        query, key, value = self.rotated(values)
        length = len(query)
        positions = np.arange(length)
        seen = np.tri(length, dtype=bool) & (positions >= first_keys(positions, self.window, self.is_chunked)[:, None])
        scores = np.einsum("skgd,tkd->kgst", query, key) * self.scale
        if self.query_scales:
            scores *= self.query_scales.read()[:length, None]
        scores = np.where(seen, self.cap * np.tanh(scores) if self.cap else scores, -np.inf)
        if self.slopes:
            scores -= self.slopes.read().reshape(self.kv_heads, -1, 1, 1) * np.subtract.outer(*[np.arange(length)] * 2)
        totals = np.logaddexp.reduce(scores, -1, keepdims=True)
        if self.sinks:
            totals = np.logaddexp(totals, self.sinks.read().reshape(self.kv_heads, -1, 1, 1))
        weights = np.exp(scores - totals)
        return np.asarray(np.einsum("kgst,tkd->skgd", weights, value)).reshape(length, -1)

    def fault(self) -> str | None:
        kv_width = self.kv_heads * self.head_dim
        widths = [value.width for value in self.projections]
        if widths not in ([self.output.width, kv_width, kv_width], [self.kv_heads * self.segment]):
            return "its projections don't fit its heads"
        return None if (self.table.columns if self.table else 0) == 2 * self.pairing.dims else "its table doesn't fit"
