"""Recognises what leads from a projection to its heads: the split, the per-head norm, and RoPE."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from mpkc.frontend.patterns.affine import (
    Coordinates,
    Expander,
    Sum,
    compacted,
    follow_layout,
    mesh,
    reshaped,
    same,
)
from mpkc.frontend.patterns.forms import NormOf, find_norm
from mpkc.frontend.trace.node import LAYOUT_OPS, Depends, Node, before_layout, upstream
from mpkc.ops.attention import Pairing
from mpkc.support.arrays import Array

# All coordinates in attention have these axes.
BATCH, HEAD, QUERY, KEY, DIM = range(5)
# This says what the attention task itself applies to a projection: a per-head norm and RoPE, only RoPE, or nothing.
Takes: TypeAlias = Literal["norm", "rotation", "nothing"]
Columns: TypeAlias = tuple[int, ...]  # These select and order columns. An empty tuple keeps the row as it is.


def as_columns(chosen: Array, width: int) -> Columns:
    return () if np.array_equal(chosen, np.arange(width)) else tuple(chosen.tolist())


class TraceShape(NamedTuple):
    """Describes the tokens of one trace: in each sequence, `new` of them follow `past` earlier ones."""

    batch: int
    past: int
    new: int

    @property
    def rows(self) -> int:
        return self.batch * self.new


@dataclass(frozen=True)
class Heads:
    projection: Node  # It has a row for each token.
    columns: Columns
    count: int
    norm: NormOf | None
    norm_weight: Node | None
    pairing: Pairing
    direct: Array  # This is each dimension's own RoPE factor, as [position, dimension].
    partner: Array  # This is the factor of the dimension that it is paired with.


class HeadFinder:
    def __init__(self, expander: Expander, trace_shape: TraceShape) -> None:
        self.expander, self.t, self.trace_shape = expander, expander.t, trace_shape
        self._rotations: dict[Sum, tuple[Pairing, Array, Array]] = {}

    def find(self, node: Node, at: Coordinates, heads: int, dim: int, takes: Takes) -> Heads:
        """`at` is where `node` has, for each of the query heads, the vector of each new token.

        All that the attention's task doesn't take over counts as the projection.
        """

        def is_source(value: Node) -> bool:
            if takes == "nothing":
                return value.op not in LAYOUT_OPS
            if value.op == "concat":  # It may join heads that each have a separate norm.
                return all(is_source(before_layout(part)) for part in value.inputs) and value.detail < value.rank - 1
            inner, *constants = sorted(value.inputs or [value], key=lambda operand: not operand.varies)
            has_constant = bool(constants) and not constants[0].varies
            is_norm_weight = (
                value.op == "mul" and has_constant and find_norm(self.t, inner) and self._is_norm_weight(constants[0])
            )
            return (
                bool(is_norm_weight)
                or self._norm(value, dim) is not None
                or (value.op in ("add", "sub") and has_constant)
            )

        total, sources = self.expander.expand(node, at, is_source)
        if len(sources) != 1 or any(term.source is None for term in total.terms):
            raise node.refuse("each of an attention's queries, keys and values must come from one projection")
        source = sources[0]
        norm, norm_weight = (takes == "norm" and self._norm(source, dim)) or (None, None)
        places = [follow_layout(norm.input, term.at) if norm else (source, term.at) for term in total.terms]
        projection, columns = self._in_rows(node, places[0][0], [where for _, where in places], heads)
        # A head starts at the lowest column that it reads.
        starts = np.min(
            [
                np.where(term.live, column, projection.size).min((0, 2, 3, 4), keepdims=True)
                + np.zeros((1, heads, 1, 1, 1), int)
                for term, column in zip(total.terms, columns, strict=True)
            ],
            0,
        )
        distinct = np.array(list(dict.fromkeys(starts.flat)))
        dims = [column - starts for column in columns]
        in_head = all(np.all(~term.live | (read_dim < dim)) for term, read_dim in zip(total.terms, dims, strict=True))
        whole_head = not norm or all(
            same([term.at[-1]], [read_dim]) for term, read_dim in zip(total.terms, dims, strict=True)
        )
        if not in_head or not whole_head or not np.array_equal(starts.flat, distinct.repeat(heads // len(distinct))):
            raise node.refuse("a head must be a run of its own token's projection, and a KV head serve a run of heads")
        if total not in self._rotations:
            dim_index = mesh(1, 1, 1, 1, dim)[DIM]
            self._rotations[total] = _rotation(
                node, total, [compacted(read_dim) for read_dim in dims], dim_index, self.trace_shape.new
            )
        chosen = as_columns((distinct[:, None] + np.arange(dim)).reshape(-1), projection.size // self.trace_shape.rows)
        return Heads(projection, chosen, len(distinct), norm, norm_weight, *self._rotations[total])

    def forget(self) -> None:
        self._rotations.clear()

    @staticmethod
    def _is_norm_weight(constant: Node) -> bool:
        """Tells a norm weight from a RoPE factor, which may directly follow a norm that has no weight."""
        operators = {source.op for source in upstream([constant])}
        return "stored" in operators and operators.isdisjoint(["positions", "cos", "sin", "take", "slice"])

    def _in_rows(self, user: Node, source: Node, places: list[Coordinates], heads: int) -> tuple[Node, list[Array]]:
        """Returns the source, or a view of it with tokens before heads, and the column of each place in it."""
        batch, _, new = self.trace_shape
        sequence, _, token, *_ = mesh(batch, heads, new, 1, 1)
        width, rest = divmod(source.size, self.trace_shape.rows)
        if not rest and source.rank:
            found = [reshaped(where, source.shape, (batch, new, width)) for where in places]
            if all(same(where[:2], [sequence, token]) for where in found):
                return source, [_full_rank(where[2]) for where in found]
            run = math.prod(source.shape[min(3, source.rank - 1) :])
            grid = batch, width // run, new, run
            found = [reshaped(where, source.shape, grid) for where in places if math.prod(grid) == source.size]
            if found and all(same(where[::2], [sequence, token]) for where in found):
                with self.t.like(source):
                    view = self.t.transpose(self.t.reshape(source, grid), [0, 2, 1, 3])
                return view, [_full_rank(where[1] * grid[3] + where[3]) for where in found]
        raise user.refuse("a head must be a run of its own token's projection, and a KV head serve a run of heads")

    def _norm(self, node: Node, dim: int) -> tuple[NormOf, Node | None] | None:
        norm_weight = None
        if node.op == "mul" and not all(value.varies for value in node.inputs):
            node, norm_weight = sorted(node.inputs, key=lambda value: not value.varies)
            if norm_weight.shape != (dim,) or norm_weight.depends is not Depends.NOTHING:
                return None
        norm = find_norm(self.t, node)
        return (norm, norm_weight) if norm and not norm.centered and node.shape[-1] == dim else None


def _full_rank(values: Array) -> Array:
    return values + np.zeros((1,) * 5, int)


def _rotation(node: Node, total: Sum, dims: list[Array], dim_index: Array, tokens: int) -> tuple[Pairing, Array, Array]:
    crossing = {id(term): term.live & (read != dim_index) for term, read in zip(total.terms, dims, strict=True)}
    rotated = max(int(np.max((dim_index + 1) * crosses)) for crosses in crossing.values())
    for pairing in (Pairing(rotated), Pairing(rotated, interleaved=True)):
        partners = np.concatenate([pairing.partners(), np.arange(rotated, dim_index.size)])
        terms = zip(crossing.values(), dims, strict=True)
        if rotated % 2 == 0 and all(np.all(~crosses | (read == partners)) for crosses, read in terms):
            break
    else:
        raise node.refuse("a rotary embedding must pair neighbours or halves, among the first dimensions of a head")

    def table(factors: Array) -> Array:
        factors = factors + np.zeros((1, 1, tokens, 1, dim_index.size))
        if not np.all(factors == factors[:1, :1, :, :1]):
            raise node.refuse("its rotary factors differ between heads or sequences, or are not numbers")
        return factors[0, 0, :, 0]

    return (
        pairing,
        table(total.total(lambda term: ~crossing[id(term)])),
        table(total.total(lambda term: crossing[id(term)])),
    )
