"""Defines a matmul with a matrix for each head, as latent attention has on either side."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from mpkc.ir import index
from mpkc.ir.expression import Expr, call, load, make
from mpkc.ir.operator import NOMINAL_COST, NamedOperands, Operator, Settings, Values
from mpkc.ir.regions import Region
from mpkc.ir.values import Activation, Constant, Layout
from mpkc.ops.generated import Generated, elementwise
from mpkc.ops.tiling import grid_tiles
from mpkc.support.arrays import Array

BLOCK_TOKENS, CHUNK_COLUMNS = 16, 64  # A warp multiplies this many tokens by up to this many columns of one head.


@dataclass(frozen=True)
class HeadLinearSettings(Settings):
    heads: int
    k: int  # These two are the sizes of one head's input and output.
    n: int
    is_transposed: bool
    chunk_columns: int
    in_panels: bool


@dataclass(frozen=True)
class HeadLinear(Operator):
    """The matrices lie one below another, by rows. Each is [N, K], or [K, N] if it `is_transposed`."""

    kernel = "HeadLinear"
    header = "gemm/head_linear"

    input: Activation
    matrices: Constant
    heads: int
    is_transposed: bool
    is_prefill: bool = field(default=False, kw_only=True)

    @property
    def layout(self) -> Layout | None:
        return "panels" if self.is_prefill else "row_major"

    @property
    def sizes(self) -> tuple[int, int]:
        """Returns K and N."""
        return self.input.width // self.heads, self.output.width // self.heads

    @property
    def suits_kernel(self) -> bool:
        return all(size % 8 == 0 for size in self.sizes) and self.output.element == self.input.element == "model"

    def named_operands(self) -> NamedOperands:
        return {"matrices": self.matrices, "input": self.input, "output": self.output}

    def _chunk_columns(self, rows: int) -> int:
        # With few tokens, the smallest chunks give the most warps some weights to load.
        return CHUNK_COLUMNS if rows > BLOCK_TOKENS else 16 if self.is_transposed else 8

    def tiles(self, rows: int, workers: int) -> list[Region]:
        return grid_tiles(rows, BLOCK_TOKENS, self.output.width, self._chunk_columns(rows), workers, self.heads)

    def cost(self, tile: Region) -> int:
        return NOMINAL_COST + 2 * tile.columns * self.sizes[0]

    def settings(self, rows: int, workers: int) -> Settings:
        return HeadLinearSettings(
            self.heads, *self.sizes, self.is_transposed, self._chunk_columns(rows), self.is_prefill
        )

    def traits(self) -> list[str]:
        return [f"{self.heads} heads of {self.sizes[1]}x{self.sizes[0]}"]

    def evaluate(self, values: Values, feeds: Mapping[str, Array]) -> Array:
        x, matrices = values[self.input], self.matrices.read().reshape(self.heads, -1, self.matrices.columns)
        products = np.einsum(
            f"thk,h{'kn' if self.is_transposed else 'nk'}->thn", x.reshape(len(x), self.heads, -1), matrices
        )
        return np.asarray(products).reshape(len(x), -1)

    def as_generic(self) -> Generated:
        depth, columns = self.sizes
        k = index.loop_variable("k", depth)

        def element(at: Expr) -> Expr:
            head, n = index.unflat(at, (self.heads, columns))
            place, shape = ((k, n), (depth, columns)) if self.is_transposed else ((n, k), (columns, depth))
            weight = load(1, index.flat((head, *place), (self.heads, *shape)))
            return make(
                "reduce", [k, call("mul", load(0, index.total([(head, depth), (k, 1)])), weight)], "sum", "float"
            )

        return elementwise(self.name, self.output, (self.input, self.matrices), element)
