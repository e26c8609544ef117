"""Defines the form of a scan that takes a prompt in chunks, on tensor cores."""

from dataclasses import dataclass

from mpkc.ir.delta_rule import DOT, DeltaRule, as_delta_rule
from mpkc.ir.expression import load
from mpkc.ir.operator import NOMINAL_COST, Settings
from mpkc.ir.regions import Region
from mpkc.ops.generated import Function
from mpkc.ops.scan import NEW_STATE, OLD_STATE, Scan

WARP_COLUMNS, MAX_TASK_COLUMNS = 16, 128
MAX_LENGTH = 128  # A warp keeps its columns in the accumulators of its mma.


@dataclass(frozen=True)
class ChunkedScanSettings(Settings):
    scan: Settings
    erases: bool


@dataclass(frozen=True)
class ChunkedScan(Scan):
    """A task is some columns that share their keys, queries and gates."""

    kernel = "ChunkedScan"
    header = "recurrent/chunked_scan"

    rule: DeltaRule

    @staticmethod
    def of(scan: Scan) -> "ChunkedScan | None":
        if not (scan.update and scan.readout) or not 1 < scan.element.extent <= MAX_LENGTH:
            return None
        states = load(OLD_STATE, scan.element), load(NEW_STATE, scan.element)
        rule = as_delta_rule(scan.update, scan.readout, scan.column, scan.element, *states)
        if not rule or rule.group % WARP_COLUMNS:
            return None
        recurrence = scan.column, scan.element, scan.update, scan.readout
        return ChunkedScan(scan.name, scan.output, scan.sources, *recurrence, rule, is_prefill=True)

    def functions(self) -> list[Function]:
        rule, column = self.rule, (self.column,)
        scalars = {name: getattr(rule, name) for name in ("decay", "erase", "value_scale", "query_scale", "value")}
        return [
            *super().functions(),
            Function("key", column, rule.key, element=self.element),
            Function("query", column, rule.query, element=self.element),
            *(Function(name, column, value) for name, value in scalars.items() if value),
            Function("finish", (*column, DOT), rule.finish, self.column),
        ]

    def tiles(self, rows: int, workers: int) -> list[Region]:
        extent, group = self.column.extent, self.rule.group
        widths = [width for width in range(WARP_COLUMNS, MAX_TASK_COLUMNS + 1, WARP_COLUMNS) if group % width == 0]
        width = next((width for width in widths if extent <= width * workers), widths[-1])
        return [Region(0, rows, first, width) for first in range(0, extent, width)]

    def cost(self, tile: Region) -> int:
        return NOMINAL_COST + 8 * self.element.extent * (tile.columns + tile.rows)

    def settings(self, rows: int, workers: int) -> Settings:
        return ChunkedScanSettings(super().settings(rows, workers), erases=self.rule.erase is not None)

    @property
    def batch(self) -> int:
        return 1
