"""Defines a batched matmul of any two tensors, and attention under any mask. Their operands are expressions."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mpkc.ir import expression, index
from mpkc.ir.expression import Expr
from mpkc.ir.operator import NOMINAL_COST, Settings, Values
from mpkc.ir.regions import Region
from mpkc.ir.values import Activation, Constant
from mpkc.ops.generated import WARPS, ExpressionOperator, Function, grids, item_tiles
from mpkc.support.arrays import Array, ceil_div

PRODUCT = expression.make("given", (), "product", "float")
LANE = index.loop_variable("lane", 8)  # This counts the elements of a piece, which is one load.
MAX_ATTENTION_DEPTH = 256


class Axes(NamedTuple):
    """Holds the loop variables of a matmul. Tensor cores take pieces along `depth` (K) and `width`."""

    batch: Expr
    row: Expr
    column: Expr
    depth: Expr
    width: Expr  # This runs along an attention's values.

    @staticmethod
    def of(*extents: int) -> "Axes":
        return Axes(*map(index.loop_variable, Axes._fields, (*extents, 1)))


def piece_of(axis: Expr) -> Expr:
    """Returns the variable that counts pieces along an axis. The last piece may end in zeros."""
    return index.loop_variable("piece", ceil_div(axis.extent, LANE.extent))


@dataclass(frozen=True)
class TensorProduct(ExpressionOperator):
    axes: Axes
    left: Expr
    right: Expr
    result: Expr  # This is a function of PRODUCT.
    place: Expr

    def rounded_inputs(self) -> set[Activation | Constant]:
        """Returns the sources that only the tensor cores read."""

        def loaded(functions: Iterable[Function]) -> set[Activation | Constant]:
            parts = expression.parts_of(root for function in functions for root in function.roots)
            return {self.sources[part.detail] for part in parts if part.op == "load"}

        functions = self.functions()
        operands = loaded(function for function in functions if function.lane)
        return operands - loaded(function for function in functions if not function.lane)

    def _operand(self, function: Function, values: Values, feeds: Mapping[str, Array]) -> Array:
        """The result has the shape [rows of the step, batch, row or column, depth or width]."""
        given = grids(*function.parameters, *filter(None, [function.lane]))
        found = self._compute(function.value, given, values, feeds)
        shape = np.broadcast_shapes(found.shape, *(grid.shape for grid in given.values()))
        return np.broadcast_to(found, shape).reshape(*shape[:3], -1)

    def _stored(self, product: Array, last: Expr, values: Values, feeds: Mapping[str, Array]) -> Array:
        given = grids(self.axes.batch, self.axes.row, last) | {PRODUCT: product}
        results, places = (self._compute(root, given, values, feeds) for root in (self.result, self.place))
        return self._placed(results, places + 0 * given[last], values, feeds)


@dataclass(frozen=True)
class MatmulSettings(Settings):
    m: int
    n: int
    k: int
    block_m: int
    block_n: int
    split_k: int  # This many warps divide K.
    exact: bool
    steps: bool  # The rows are the step's tokens.


@dataclass(frozen=True)
class MaskedAttentionSettings(Settings):
    queries: int
    keys: int
    head_dim: int
    value_dim: int
    chunk: int  # A unit has this many columns of the values.
    zero_if_masked: bool
    zero_if_nan: bool


@dataclass(frozen=True)
class Matmul(TensorProduct):
    """A unit is a block of the result. Some warps divide K among them (split-K)."""

    kernel = "Matmul"
    header = "generic/matmul"

    exact: bool = False  # It computes in float32 throughout, and so without tensor cores.

    def functions(self) -> list[Function]:
        batch, row, column, depth, _ = self.axes
        along, lane = (depth, None) if self.exact else (piece_of(depth), LANE)
        return [
            Function("left", (batch, row, along), self.left, lane=lane),
            Function("right", (batch, column, along), self.right, lane=lane),
            Function("store", (batch, row, column, PRODUCT), self.result, self.place),
        ]

    def _block(self, rows: int) -> tuple[int, int]:
        return (min(1 << (rows - 1).bit_length(), 8), 4) if self.exact else (16 if rows <= 16 else 32, 32)

    def _units(self, rows: int) -> int:
        rows = self.axes.row.extent if self.output.rows else rows
        height, width = self._block(rows)
        return self.axes.batch.extent * ceil_div(rows, height) * ceil_div(self.axes.column.extent, width)

    def _split(self, rows: int, workers: int) -> int:
        split = 1
        while (
            split < WARPS and self._units(rows) * split * 2 <= workers * WARPS and split * 64 <= self.axes.depth.extent
        ):
            split *= 2
        return split

    def tiles(self, rows: int, workers: int) -> list[Region]:
        if self.output.rows:
            return item_tiles(self._units(rows), WARPS // self._split(rows, workers), workers)
        return [Region(0, rows, *cut[2:]) for cut in item_tiles(self.output.width, 4, workers)]

    def cost(self, tile: Region) -> int:
        return NOMINAL_COST + tile.columns * self.axes.depth.extent * (16 if self.exact else 32)

    def settings(self, rows: int, workers: int) -> Settings:
        m = self.axes.row.extent if self.output.rows else rows
        block_m, block_n = self._block(m)
        return MatmulSettings(
            m=m,
            n=self.axes.column.extent,
            k=self.axes.depth.extent,
            block_m=block_m,
            block_n=block_n,
            split_k=self._split(rows, workers),
            exact=self.exact,
            steps=not self.output.rows,
        )

    def evaluate(self, values: Values, feeds: Mapping[str, Array]) -> Array:
        left, right = (self._operand(function, values, feeds) for function in self.functions()[:2])
        return self._stored(left @ right.swapaxes(-1, -2), self.axes.column, values, feeds)


@dataclass(frozen=True)
class MaskedAttention(TensorProduct):
    """Computes softmax(score(left · right)) times values. A unit is 16 queries and some columns of the values."""

    kernel = "MaskedAttention"
    header = "generic/masked_attention"

    score: Expr  # This is a function of PRODUCT.
    hidden: Expr  # Where this holds, the score is minus infinity, whatever the product.
    value: Expr
    guard: str  # This says when a row gives zeros: if it is wholly "masked", if it is "nan", or "never".

    def functions(self) -> list[Function]:
        batch, row, column, depth, width = self.axes
        return [
            Function("query", (batch, row, piece_of(depth)), self.left, lane=LANE),
            Function("key", (batch, column, piece_of(depth)), self.right, lane=LANE),
            Function("value", (batch, column, piece_of(width)), self.value, lane=LANE),
            Function("score", (batch, row, column, PRODUCT), self.score),
            Function("hidden", (batch, row, column), self.hidden),
            Function("store", (batch, row, width, PRODUCT), self.result, self.place),
        ]

    def _units(self, chunk: int) -> int:
        return self.axes.batch.extent * ceil_div(self.axes.row.extent, 16) * ceil_div(self.axes.width.extent, chunk)

    def _chunk(self, workers: int) -> int:
        return 64 if self.axes.width.extent <= 64 or self.axes.depth.extent > 128 or self._units(64) <= workers else 128

    def tiles(self, rows: int, workers: int) -> list[Region]:
        return item_tiles(self._units(self._chunk(workers)), 1, workers)

    def cost(self, tile: Region) -> int:
        return NOMINAL_COST + tile.columns * self.axes.column.extent * self.axes.depth.extent * 4

    def settings(self, rows: int, workers: int) -> Settings:
        return MaskedAttentionSettings(
            queries=self.axes.row.extent,
            keys=self.axes.column.extent,
            head_dim=self.axes.depth.extent,
            value_dim=self.axes.width.extent,
            chunk=self._chunk(workers),
            zero_if_masked=self.guard != "never",
            zero_if_nan=self.guard == "nan",
        )

    def evaluate(self, values: Values, feeds: Mapping[str, Array]) -> Array:
        query, key, value = (self._operand(function, values, feeds) for function in self.functions()[:3])
        given = grids(*self.axes[:3]) | {PRODUCT: query @ key.swapaxes(-1, -2)}
        scores = self._compute(self.score, given, values, feeds)
        with np.errstate(all="ignore"):
            top = scores.max(-1, keepdims=True)
            weights = np.exp(scores - top) / np.exp(scores - top).sum(-1, keepdims=True)
        zeroed = {"never": False, "masked": top == -np.inf, "nan": np.isnan(weights)}[self.guard]
        product = (np.where(zeroed, 0, weights) @ value)[..., : self.axes.width.extent]
        return self._stored(product, self.axes.width, values, feeds)
