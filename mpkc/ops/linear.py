"""A matmul with constant weights, with a norm before it and a formula after it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from mpkc._runtime import MAX_ROWS
from mpkc.ir.choices import MOST_PASS_GROUPS
from mpkc.ir.formula import evaluate
from mpkc.ir.operator import FormulaOperator, Settings, Values
from mpkc.ir.regions import Region
from mpkc.ir.values import Activation, Constant, Operand, row_stride
from mpkc.ops.norm import InputNorm
from mpkc.ops.tiling import split_columns
from mpkc.support.arrays import Array, ceil_div

GROUP_ROWS = 8  # of weights, in one mma
MOST_MATRICES = 2
CANDIDATE_BYTES = 8


@dataclass(frozen=True)
class Linear(FormulaOperator):
    """The formula of `input @ matrix.T` for each matrix."""

    header = "gemm/linear"

    input: Activation
    matrices: tuple[Constant, ...]
    norm: InputNorm | None = None
    segments: int = 1  # equal parts of the output that no tile straddles, so that each has its own event
    argmax: bool = False  # each tile stores only its best column, and the one that it draws
    polls: bool = False
    most_groups: int = 0  # if they aren't 0, as in Choices
    most_tiles: int = 0

    def operands(self) -> list[Operand | None]:
        gain = self.norm.gain if self.norm else None
        bias = [self.norm.bias] if self.norm and self.norm.bias else []
        first, *others = self.matrices if self.borrows else [self.streamed]
        return [first, self.input, self.output, gain, *self.formula_operands(), *others, *bias]

    @property
    def borrows(self) -> bool:
        return self.matrices[0].borrowed

    @property
    def shape(self) -> str:
        return f"{self.output.width * len(self.matrices)}x{self.input.width}"

    @cached_property
    def streamed(self) -> Constant:
        """Its matrices, with their rows interleaved."""
        count, width = len(self.matrices), self.matrices[0].rows
        if count == 1:
            return self.matrices[0]
        pieces = [piece for i, matrix in enumerate(self.matrices) for piece in matrix.moved(0, width, i, count)]
        return replace(self.matrices[0], rows=width * count, pieces=tuple(pieces))

    def whole_inputs(self) -> list[Activation]:
        return [self.input]

    def polled_inputs(self) -> list[Activation]:
        return self.inputs() if self.polls else []

    def gains(self) -> list[Constant]:
        return super().gains() + ([self.norm.gain] if self.norm else [])

    def tiles(self, rows: int, workers: int) -> list[Region]:
        # Up to 16 rows share a tile, because cutting them would load its weights again.
        bands = [(row, min(rows - row, MAX_ROWS)) for row in range(0, rows, MAX_ROWS)]
        segment = self.output.width // self.segments
        granule = GROUP_ROWS if self.borrows else GROUP_ROWS // len(self.matrices)
        workers = min(workers, self.most_tiles or workers)
        cuts = split_columns(segment, granule, max(workers // (self.segments * len(bands)), 1))
        return [
            Region(*band, i * segment + first, count)
            for i in range(self.segments)
            for first, count in cuts
            for band in bands
        ]

    def cost(self, tile: Region) -> int:
        return tile.columns * len(self.matrices) * self.input.width * 2

    def output_row_bytes(self, workers: int) -> int:
        if self.argmax:
            return row_stride(2 * len(self.tiles(1, workers))) * CANDIDATE_BYTES
        return super().output_row_bytes(workers)

    def _task_groups(self, rows: int, workers: int) -> int:
        return ceil_div(max(tile.columns for tile in self.tiles(rows, workers)) * len(self.matrices), GROUP_ROWS)

    def settings(self, rows: int, workers: int) -> Settings:
        tiles, task_groups = self.tiles(rows, workers), self._task_groups(rows, workers)
        rows = min(1 << (rows - 1).bit_length(), MAX_ROWS)
        # Borrowed matrices can't be interleaved, so a pass takes a group of each in turn.
        turn = len(self.matrices) if self.borrows else 1
        groups = ceil_div(task_groups, turn)
        # With many rows, the staged input leaves fewer registers for weights.
        passes = ceil_div(
            groups, max(min(MOST_PASS_GROUPS if rows <= 2 else 6, self.most_groups or groups * turn) // turn, 1)
        )
        return {
            **self.formula_settings(),
            "Rows": rows,
            "Depth": self.input.width,
            "Groups": ceil_div(groups, passes) * turn,
            "Fixed": bool(self.output.rows),
            "Float": self.output.element == "fp32",
            "Borrowed": self.borrows,
            "Packed": self.matrices[0].packed,
            "Polls": self.polls,
            "Products": len(self.matrices),
            "Norm": bool(self.norm and not self.norm.bias),
            "LayerNorm": bool(self.norm and self.norm.bias),
            "Epsilon": self.norm.epsilon if self.norm else 0.0,
            "Argmax": self.argmax,
            "Tiles": len(tiles) if self.argmax else 0,
        }

    def evaluate(self, values: Values, feeds: Mapping[str, Array]) -> Array:
        x = self.norm.apply(values[self.input]) if self.norm else values[self.input]
        return evaluate(self.formula, values, tuple(x @ matrix.read().T for matrix in self.matrices))

    def traits(self) -> list[str]:
        joined = len({piece.weight for matrix in self.matrices for piece in matrix.pieces})
        traits = {
            self.shape: True,
            f"{joined} weights as one": joined > 1,
            "packed": self.matrices[0].packed,
            f"{'LayerNorm' if self.norm and self.norm.bias else 'RMSNorm'} of its input": self.norm,
            **dict.fromkeys(super().traits(), True),
            "starts the sampling": self.argmax,
        }
        return [trait for trait, holds in traits.items() if holds]

    def fault(self) -> str | None:
        if any((matrix.rows, matrix.columns) != (self.output.width, self.input.width) for matrix in self.matrices):
            return "a matrix doesn't fit its input and output"
        if self.segments > 1 and self.output.width % (self.segments * GROUP_ROWS):
            return "its segments aren't whole groups of rows"
        return (
            "its gain has another width"
            if self.norm and self.norm.gain.rows != self.input.width
            else self.formula_fault()
        )
