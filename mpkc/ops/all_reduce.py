"""Defines the operators by which tensor-parallel ranks exchange partial sums and logits."""

from collections.abc import Mapping
from dataclasses import dataclass

from mpkc._runtime import MAX_PREFILL_TOKENS, MAX_RANKS, MAX_WORKERS
from mpkc.ir.formula import evaluate
from mpkc.ir.operator import EpilogueSettings, FormulaOperator, NamedOperands, Operator, Settings, Values
from mpkc.ir.regions import Region
from mpkc.ir.tgraph import Exchange
from mpkc.ir.values import Activation, Layout, Operand, Workspace
from mpkc.ops.prefill_rows import PrefillOperator
from mpkc.ops.tokens import Sample
from mpkc.support.arrays import Array


@dataclass(frozen=True)
class PutSettings(Settings):
    ranks: int
    width: int
    in_panels: bool


@dataclass(frozen=True)
class RankSumSettings(Settings):
    epilogue: EpilogueSettings
    ranks: int
    in_panels: bool
    all_tiles: int  # This is the number of tiles if a task waits for them all, and 0 if it waits only for its own.


@dataclass(frozen=True)
class JointSampleSettings(Settings):
    sample: Settings
    ranks: int


@dataclass(frozen=True)
class Put(Operator):
    """Sends each tile of a matmul to the other ranks. Its output only orders tasks. It evaluates to its input."""

    kernel = "Put"
    header = "comm/all_reduce"

    matmul: Operator
    ranks: int
    inbox_number: int
    whole: bool = False  # Its events cover the whole operator.

    @property
    def is_prefill(self) -> bool:
        return isinstance(self.matmul, PrefillOperator)

    @property
    def exchange(self) -> Exchange:
        return Exchange(self.output.name, self.inbox_number, puts=True)

    def exchanged_operands(self) -> dict[str, Operand]:
        """Returns the operands that this operator shares with its RankSum."""
        part = self.matmul.output
        inbox = Workspace(f"inbox{self.inbox_number}", "symmetric", self.ranks * part.row_bytes(in_panels=True), True)
        signals = Workspace(self.output.name, "symmetric", MAX_WORKERS * MAX_RANKS * 8)
        return {"part": part, "inbox": inbox, "signals": signals}

    @property
    def layout(self) -> Layout | None:
        return self.matmul.layout

    def named_operands(self) -> NamedOperands:
        return {**self.exchanged_operands(), "sent": self.output}

    def tiles(self, rows: int, workers: int) -> list[Region]:
        return self.matmul.tiles(rows, workers)

    def regions_read(self, tile: Region) -> list[tuple[Activation, Region]]:
        return [(self.matmul.output, self.awaited(tile))]

    def awaited(self, tile: Region) -> Region:
        return Region(0, MAX_PREFILL_TOKENS, 0, self.output.width) if self.whole else tile

    def settings(self, rows: int, workers: int) -> Settings:
        return PutSettings(ranks=self.ranks, width=self.output.width, in_panels=self.is_prefill)

    def evaluate(self, values: Values, feeds: Mapping[str, Array]) -> Array:
        return values[self.matmul.output]

    def __str__(self) -> str:
        return f"{self.output}[{self.output.width}] = put({self.matmul.output}, inbox {self.inbox_number})"


@dataclass(frozen=True)
class RankSum(FormulaOperator):
    """Adds the partial sums in rank order, then applies the epilogue. `evaluate` takes the sum from its Put."""

    kernel = "RankSum"
    header = "comm/all_reduce"

    put: Put

    @property
    def exchange(self) -> Exchange:
        return self.put.exchange._replace(puts=False)

    @property
    def layout(self) -> Layout | None:
        return self.put.layout

    def named_operands(self) -> NamedOperands:
        return {
            **self.put.exchanged_operands(),
            "output": self.output,
            "sent": self.put.output,
            "epilogue_operands": self.formula_operands(),
        }

    def tiles(self, rows: int, workers: int) -> list[Region]:
        return self.put.tiles(rows, workers)

    def regions_read(self, tile: Region) -> list[tuple[Activation, Region]]:
        parts = [(self.put.matmul.output, tile), (self.put.output, self.put.awaited(tile))]
        return parts + super().regions_read(tile)

    def settings(self, rows: int, workers: int) -> Settings:
        tiles = len(self.tiles(rows, workers)) if self.put.whole else 0
        return RankSumSettings(
            self.epilogue_settings(), ranks=self.put.ranks, in_panels=self.put.is_prefill, all_tiles=tiles
        )

    def evaluate(self, values: Values, feeds: Mapping[str, Array]) -> Array:
        return evaluate(self.formula, values, (values[self.put.output],))

    def __str__(self) -> str:
        return f"{self.output}[{self.output.width}] = rank_sum({self.put.output}, formula={self.formula})"


@dataclass(frozen=True)
class JointSample(Sample):
    """Its input is this rank's shard of the logits, and it evaluates to that shard."""

    kernel = "JointSample"
    header = "sampling/joint_sample"

    ranks: int = 1

    def settings(self, rows: int, workers: int) -> Settings:
        return JointSampleSettings(super().settings(rows, workers), ranks=self.ranks)
