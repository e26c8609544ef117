"""Defines operators whose code is generated from expressions. They run whatever no other operator recognises."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from mpkc.ir import expression, index
from mpkc.ir.expression import Expr, load, parts_of, work_of
from mpkc.ir.operator import NOMINAL_COST, NamedOperands, Operator, Settings, Values
from mpkc.ir.regions import Region
from mpkc.ir.values import Activation, Constant, Layout
from mpkc.ops.tiling import row_bands, split_columns
from mpkc.ops.tokens import TOKENS_PORT
from mpkc.support.arrays import Array, ceil_div

THREADS = 256  # A task has this many compute threads.
WARPS = THREADS // 32
THREAD_LOADS = 16  # A thread has up to this many elements of an item under way together.
MAX_POLLED_BYTES = 34 << 10  # A task that polls copies its inputs to the warps' scratch, which is this large.
# A decoder's tasks supply these values for their row.
TOKEN, POSITION = (expression.make("given", (), name, "int", (0, 2**30)) for name in ("token", "position"))


class Function(NamedTuple):
    """Describes a member of the task's `Op` struct.

    With a `place` it stores its value there in the output. With a `lane` among its variables it gives all of that
    variable's values at once, as 16-bit elements. With an `element` it gives a lane's share of that variable's values.
    """

    name: str
    parameters: tuple[Expr, ...]  # These are variables and given values.
    value: Expr
    place: Expr | None = None
    lane: Expr | None = None
    element: Expr | None = None
    states: tuple[int, ...] = ()  # A scan passes a lane's share of the columns with these source numbers.

    @property
    def roots(self) -> list[Expr]:
        return [self.value, *filter(None, [self.place])]


@dataclass(frozen=True)
class ExpressionOperator(Operator):
    """Its operands are its output, then its sources. An index counts within a row of a step, or a whole tensor."""

    sources: tuple[Activation | Constant, ...]
    is_prefill: bool = field(default=False, kw_only=True)  # Its 16-bit activations lie in panels.
    polls: bool = field(default=False, kw_only=True)

    @abstractmethod
    def functions(self) -> list[Function]: ...

    @property
    def layout(self) -> Layout | None:
        return "panels" if self.is_prefill else "row_major"

    def named_operands(self) -> NamedOperands:
        return {"output": self.output, "sources": self.sources}

    def polled_inputs(self) -> list[Activation]:
        return self.inputs() if self.polls else []

    def fits_scratch(self) -> bool:
        return sum(value.row_bytes() for value in self.inputs()) <= MAX_POLLED_BYTES

    def has_checks(self) -> bool:
        return expression.has_checks(root for function in self.functions() for root in function.roots)

    def _compute(
        self, root: Expr, given: Mapping[Expr | str, Array], values: Values, feeds: Mapping[str, Array]
    ) -> Array:
        """The arrays in `given` have a first axis for the step's rows."""
        rank = max(value.ndim for value in given.values())
        rows = np.arange(self._row_count(values, feeds)).reshape(-1, *[1] * (rank - 1))
        row: dict[Expr | str, Array] = {POSITION: rows}
        if TOKENS_PORT in feeds and not self.output.rows:
            row[TOKEN] = np.asarray(feeds[TOKENS_PORT])[rows]
        arrays = [
            source.read().reshape(-1) if isinstance(source, Constant) else values[source] for source in self.sources
        ]

        def read(slot: int, at: Array) -> Array:
            source = self.sources[slot]
            by_row = isinstance(source, Activation) and not source.rows
            return np.asarray(arrays[slot][rows, at] if by_row else arrays[slot].reshape(-1)[at])

        return expression.evaluate(root, {**given, **row}, read)

    def _row_count(self, values: Values, feeds: Mapping[str, Array]) -> int:
        return 1 if self.output.rows else len(next(iter(values.values())) if values else feeds[TOKENS_PORT])

    def _placed(self, results: Array, places: Array, values: Values, feeds: Mapping[str, Array]) -> Array:
        """An operator that changes a caller's tensor leaves the rest of it as it is."""
        count = self._row_count(values, feeds)
        output = np.zeros((count, self.output.size), results.dtype)
        if self.output.port and self.output.port.name in feeds:
            output[:] = np.reshape(feeds[self.output.port.name], -1)
        results, places, rows = np.broadcast_arrays(
            results, places, np.arange(count).reshape(-1, *[1] * (places.ndim - 1))
        )
        output[rows, places] = results
        return output.reshape(-1, self.output.width)

    def __str__(self) -> str:
        sizes = ", ".join(f"{function.name} {function.value}" for function in self.functions())
        return f"{self.output}[{self.output.size}] = {self.kind}({' '.join(map(str, self.sources))}; {sizes})"


def grids(*variables: Expr) -> dict[Expr | str, Array]:
    """Returns all values of the variables, each along an axis of its own, after one for the rows."""
    return dict(zip(variables, np.ix_([0], *(range(variable.extent) for variable in variables))[1:], strict=True))


def item_tiles(items: int, min_items: int, workers: int) -> list[Region]:
    """For an output of fixed size, the columns of a tile count the task's items."""
    return [Region(0, 1, first, count) for first, count in split_columns(items, min_items, workers)]


@dataclass(frozen=True)
class GeneratedSettings(Settings):
    lanes: int  # This many threads share an item.
    items: int
    item_columns: int  # An item is this many of a tile's columns.
    steps: bool  # A task takes some tokens of a step, rather than some items of a fixed-size tensor.
    polls: bool


@dataclass(frozen=True)
class Generated(ExpressionOperator):
    """Stores `value` at `place`, for every value of two variables.

    Some lanes share each value of `outer`. They divide among them the values of `inner`, and the reductions that
    depend on no other variable, so that a norm or a softmax reads its row from one SM.
    """

    kernel = "Generated"
    header = "generic/generated"

    outer: Expr
    inner: Expr
    value: Expr
    place: Expr

    def functions(self) -> list[Function]:
        return [Function("compute", (self.outer,), self.value, self.place)]

    @property
    def work(self) -> int:
        return work_of([self.value], [self.outer]) + self.outer.extent * self.inner.extent

    def only_moves(self) -> bool:
        """Says whether each element of the output is an element of a source, chosen by its index alone."""
        parts = parts_of([self.value])
        compares = any(arg.kind == "float" for part in parts if part.kind != "float" for arg in part.args)
        return not compares and all(part.op in ("load", "where") for part in parts if part.kind == "float")

    def for_prefill(self) -> "Generated":
        """A thread waits for L2 once for each item, so an item of a single element becomes one of many."""
        extent = self.outer.extent
        size = math.gcd(extent, 32 * THREAD_LOADS)
        if self.inner.extent > 1 or size < 32 or any(part.op == "reduce" for part in parts_of([self.value])):
            return replace(self, is_prefill=True)
        outer, inner = index.loop_variable("outer", extent // size), index.loop_variable("inner", size)
        at = index.total([(outer, size), (inner, 1)])
        value, place = (expression.substitute(root, self.outer, at) for root in (self.value, self.place))
        return replace(self, outer=outer, inner=inner, value=value, place=place, is_prefill=True)

    def lanes(self) -> int:
        shared = [part for part in parts_of([self.value]) if part.op == "reduce" and part.free <= {self.outer}]
        longest = max([self.inner.extent, *(part.args[0].extent for part in shared)])
        loads = [part.args[0] for part in parts_of([self.value]) if part.op == "load"]
        # Neighbouring threads should read neighbouring elements.
        if self.outer.extent >= 32 * THREADS and not any(
            factor == 1 and self.outer not in atom.free for at in loads for atom, factor in index.split(at)[0]
        ):
            return 1
        if longest >= 4 * THREADS and self.outer.extent <= (THREADS if self.output.rows else 2):
            return THREADS
        # A prefill step has items enough for all threads, so each takes more elements of one.
        wanted = max(ceil_div(longest, THREAD_LOADS), min(longest, 8)) if self.is_prefill else longest
        return min(1 << (wanted - 1).bit_length(), 32)

    def tiles(self, rows: int, workers: int) -> list[Region]:
        if self.output.rows:
            return item_tiles(self.outer.extent, THREADS // self.lanes(), workers)
        is_in_order = self.place is index.flat((self.outer, self.inner), (self.outer.extent, self.inner.extent))
        if rows > workers or not is_in_order:
            return row_bands(rows, self.output.width, workers)
        # A task waits for L2 once for each round of its threads, so with few tokens several tasks share each.
        cuts = split_columns(self.output.width, THREADS // self.lanes() * self.inner.extent, workers // rows)
        return [Region(row, 1, *columns) for row in range(rows) for columns in cuts]

    def cost(self, tile: Region) -> int:
        return NOMINAL_COST + (self.work * tile.columns // self.outer.extent // 4 if self.output.rows else 0)

    def settings(self, rows: int, workers: int) -> Settings:
        return GeneratedSettings(
            lanes=self.lanes(),
            items=self.outer.extent,
            item_columns=1 if self.output.rows else self.output.width // self.outer.extent,
            steps=not self.output.rows,
            polls=self.polls,
        )

    def evaluate(self, values: Values, feeds: Mapping[str, Array]) -> Array:
        given = grids(self.outer, self.inner)
        results, places = (self._compute(root, given, values, feeds) for root in (self.value, self.place))
        return self._placed(results, places + 0 * given[self.outer], values, feeds)


def elementwise(
    name: str, output: Activation, sources: tuple[Activation | Constant, ...], value: Callable[[Expr], Expr]
) -> Generated:
    """`value` gives the element at an index."""
    outer, inner = index.loop_variable("outer", output.size), index.loop_variable("inner", 1)
    return Generated(name, output, sources, outer, inner, value(outer), outer)


def look_up(name: str, output: Activation, table: tuple[Constant, ...], row: Expr, offset: int = 0) -> Generated:
    width = output.width
    return elementwise(name, output, table, lambda at: load(0, index.total([(row, width), (at, 1)], offset * width)))
