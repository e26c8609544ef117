"""Defines a matmul with constant weights, with a norm before it and an epilogue after it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property

from mpkc._runtime import MAX_ROWS
from mpkc.ir.choices import MAX_PASS_GROUPS
from mpkc.ir.formula import evaluate
from mpkc.ir.operator import EpilogueSettings, FormulaOperator, NamedOperands, Settings, Values
from mpkc.ir.quantisation import Codes
from mpkc.ir.regions import Region
from mpkc.ir.values import Activation, Constant, row_stride
from mpkc.ops.norm import InputNorm
from mpkc.ops.tiling import split_columns
from mpkc.support.arrays import Array, ceil_div

GROUP_ROWS = 8  # One mma takes this many rows of weights.
MAX_MATRICES = 2
CANDIDATE_BYTES = 8


class WeightFormat(Enum):
    """Says how a matrix lies in GPU memory. Each member has a policy in device/formats/matrix.cuh."""

    PLAIN = auto()
    PACKED = auto()  # This holds bf16 in 12 bits.
    ROW_MAJOR = auto()  # The caller's own tensor is read in place.
    QUANTISED = auto()


@dataclass(frozen=True)
class FormatSettings(Settings):
    weight_format: WeightFormat

    @staticmethod
    def of(matrix: Constant) -> "FormatSettings":
        if stored := matrix.quantisation:
            return QuantisedSettings(WeightFormat.QUANTISED, stored.codes, stored.scale_columns)
        if matrix.borrowed:
            return FormatSettings(WeightFormat.ROW_MAJOR)
        return FormatSettings(WeightFormat.PACKED if matrix.packed else WeightFormat.PLAIN)


@dataclass(frozen=True)
class QuantisedSettings(FormatSettings):
    codes: Codes
    scale_columns: int


@dataclass(frozen=True)
class GemmSettings(Settings):
    """The decode and prefill passes over a weight matrix share these settings."""

    k: int
    products: int  # Each output has this many weight rows: 2 in a gated linear.
    weight_format: FormatSettings


@dataclass(frozen=True)
class DecodePassSettings(Settings):
    epilogue: EpilogueSettings
    gemm: GemmSettings
    groups: int  # A pass has this many groups of GROUP_ROWS weight rows.
    m: int  # M is a power of two, up to MAX_ROWS.
    polls: bool
    norm: bool  # The input passes through an RMSNorm.
    layer_norm: bool
    epsilon: float


@dataclass(frozen=True)
class DecodeLinearSettings(Settings):
    decode_pass: DecodePassSettings
    fixed: bool  # The rows are the task's own, not the step's tokens.
    float_output: bool
    argmax: bool
    tiles: int  # This is the number of tiles with `argmax`, and otherwise 0.


@dataclass(frozen=True)
class Linear(FormulaOperator):
    """Computes `input @ matrix.T` for each matrix, and applies `formula` to the products as its epilogue."""

    kernel = "DecodeLinear"
    header = "gemm/decode_linear"

    input: Activation
    matrices: tuple[Constant, ...]
    norm: InputNorm | None = None
    segments: int = 1  # No tile straddles these equal parts of the output, so each part has its own event.
    argmax: bool = False  # Each tile stores only its best column, and the one that it samples.
    polls: bool = False
    most_groups: int = 0  # These two limits come from Choices, and 0 means none.
    most_tiles: int = 0

    def named_operands(self) -> NamedOperands:
        first, *others = self.matrices if self.borrows else [self.streamed]
        return {
            "weights": first,
            "input": self.input,
            "output": self.output,
            "norm_weight": self.norm.gain if self.norm else None,
            "epilogue_operands": self.formula_operands(),
            "second_weights": others,
            "norm_bias": [self.norm.bias] if self.norm and self.norm.bias else [],
        }

    @property
    def borrows(self) -> bool:
        return self.matrices[0].borrowed

    @property
    def shape(self) -> str:
        return f"{self.output.width * len(self.matrices)}x{self.input.width}"

    @cached_property
    def streamed(self) -> Constant:
        """Returns the matrices with their rows interleaved."""
        count, width = len(self.matrices), self.matrices[0].rows
        if count == 1:
            return self.matrices[0]
        pieces = [piece for i, matrix in enumerate(self.matrices) for piece in matrix.moved(0, width, i, count)]
        return replace(self.matrices[0], rows=width * count, pieces=tuple(pieces))

    def whole_inputs(self) -> list[Activation]:
        return [self.input]

    def polled_inputs(self) -> list[Activation]:
        return self.inputs() if self.polls else []

    def norm_weights(self) -> list[Constant]:
        return super().norm_weights() + ([self.norm.gain] if self.norm else [])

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

    def buffer_bytes(self, output: Activation, rows: int, workers: int) -> int:
        if self.argmax:
            return rows * row_stride(2 * len(self.tiles(1, workers))) * CANDIDATE_BYTES
        return super().buffer_bytes(output, rows, workers)

    def _task_groups(self, rows: int, workers: int) -> int:
        return ceil_div(max(tile.columns for tile in self.tiles(rows, workers)) * len(self.matrices), GROUP_ROWS)

    def gemm_settings(self) -> GemmSettings:
        matrix = self.matrices[0]
        return GemmSettings(k=matrix.columns, products=len(self.matrices), weight_format=FormatSettings.of(matrix))

    def pass_settings(self, rows: int, workers: int) -> DecodePassSettings:
        m = min(1 << (rows - 1).bit_length(), MAX_ROWS)
        # Borrowed matrices can't be interleaved, so a pass takes a group of each in turn.
        turn = len(self.matrices) if self.borrows else 1
        turns = ceil_div(self._task_groups(rows, workers), turn)
        # With many rows, the copy of the input leaves fewer registers for weights.
        max_groups = min(MAX_PASS_GROUPS if m <= 2 else 6, self.most_groups or turns * turn)
        passes = ceil_div(turns, max(max_groups // turn, 1))
        return DecodePassSettings(
            self.epilogue_settings(),
            self.gemm_settings(),
            groups=ceil_div(turns, passes) * turn,
            m=m,
            polls=self.polls,
            norm=bool(self.norm and not self.norm.bias),
            layer_norm=bool(self.norm and self.norm.bias),
            epsilon=self.norm.epsilon if self.norm else 0.0,
        )

    def settings(self, rows: int, workers: int) -> Settings:
        return DecodeLinearSettings(
            self.pass_settings(rows, workers),
            fixed=bool(self.output.rows),
            float_output=self.output.element == "fp32",
            argmax=self.argmax,
            tiles=len(self.tiles(rows, workers)) if self.argmax else 0,
        )

    def evaluate(self, values: Values, feeds: Mapping[str, Array]) -> Array:
        x = self.norm.apply(values[self.input]) if self.norm else values[self.input]
        return evaluate(self.formula, values, tuple(x @ matrix.read().T for matrix in self.matrices))

    def traits(self) -> list[str]:
        joined = len({piece.weight for matrix in self.matrices for piece in matrix.pieces})
        traits = {
            self.shape: True,
            f"{joined} weights as one": joined > 1,
            "packed": self.matrices[0].packed,
            str(self.matrices[0].quantisation): self.matrices[0].quantisation,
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
            "its norm weight has another width"
            if self.norm and self.norm.gain.rows != self.input.width
            else self.formula_fault()
        )
