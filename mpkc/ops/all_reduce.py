"""What the ranks of a split model exchange: the parts of a matmul's result, and the logits."""

from collections.abc import Mapping
from dataclasses import dataclass

from mpkc._runtime import MAX_RANKS, MAX_WIDE_ROWS, MAX_WORKERS
from mpkc.ir.formula import evaluate
from mpkc.ir.operator import FormulaOperator, Operator, Settings, Values
from mpkc.ir.regions import Region
from mpkc.ir.tgraph import Exchange
from mpkc.ir.values import Activation, Operand, Workspace
from mpkc.ops.linear import Linear
from mpkc.ops.tokens import Sample
from mpkc.ops.wide import Wide
from mpkc.support.arrays import Array


@dataclass(frozen=True)
class Put(Operator):
    """Sends each tile of a matmul to the other ranks. Its output only orders tasks, and its meaning is that part."""

    header = "comm/all_reduce"

    matmul: Linear
    ranks: int
    inbox_number: int
    whole: bool = False  # its events are operator-wide

    @property
    def wide(self) -> bool:
        return isinstance(self.matmul, Wide)

    @property
    def exchange(self) -> Exchange:
        return Exchange(self.output.name, self.inbox_number, puts=True)

    def operands(self) -> list[Operand | None]:
        part = self.matmul.output
        inbox = Workspace(f"inbox{self.inbox_number}", "symmetric", self.ranks * part.row_bytes(in_panels=True), True)
        return [part, inbox, Workspace(self.output.name, "symmetric", MAX_WORKERS * MAX_RANKS * 8), self.output]

    def tiles(self, rows: int, workers: int) -> list[Region]:
        return self.matmul.tiles(rows, workers)

    def regions_read(self, tile: Region) -> list[tuple[Activation, Region]]:
        return [(self.matmul.output, self.awaited(tile))]

    def awaited(self, tile: Region) -> Region:
        return Region(0, MAX_WIDE_ROWS, 0, self.output.width) if self.whole else tile

    def settings(self, rows: int, workers: int) -> Settings:
        return {"Ranks": self.ranks, "Width": self.output.width, "Wide": self.wide}

    def evaluate(self, values: Values, feeds: Mapping[str, Array]) -> Array:
        return values[self.matmul.output]

    def __str__(self) -> str:
        return f"{self.output}[{self.output.width}] = put({self.matmul.output}, inbox {self.inbox_number})"


@dataclass(frozen=True)
class RankSum(FormulaOperator):
    """The formula of all ranks' parts, added in rank order. To evaluate it, its put's value must be their sum."""

    header = "comm/all_reduce"

    put: Put

    @property
    def exchange(self) -> Exchange:
        return self.put.exchange._replace(puts=False)

    def operands(self) -> list[Operand | None]:
        *shared, sent = self.put.operands()
        return [*shared, self.output, sent, *self.formula_operands()]

    def tiles(self, rows: int, workers: int) -> list[Region]:
        return self.put.tiles(rows, workers)

    def regions_read(self, tile: Region) -> list[tuple[Activation, Region]]:
        own = [(self.put.matmul.output, tile), (self.put.output, self.put.awaited(tile))]
        return own + super().regions_read(tile)

    def output_row_bytes(self, workers: int) -> int:
        return self.output.row_bytes(in_panels=self.put.wide)

    def settings(self, rows: int, workers: int) -> Settings:
        tiles = len(self.tiles(rows, workers)) if self.put.whole else 0
        return self.put.settings(rows, workers) | self.formula_settings() | {"AllTiles": tiles}

    def evaluate(self, values: Values, feeds: Mapping[str, Array]) -> Array:
        return evaluate(self.formula, values, (values[self.put.output],))

    def __str__(self) -> str:
        return f"{self.output}[{self.output.width}] = rank_sum({self.put.output}, formula={self.formula})"


@dataclass(frozen=True)
class JointSample(Sample):
    """Its input, and so its meaning, is this rank's part of the logits."""

    header = "sampling/joint_sample"

    ranks: int = 1

    def settings(self, rows: int, workers: int) -> Settings:
        return super().settings(rows, workers) | {"Ranks": self.ranks}
