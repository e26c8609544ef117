"""Defines the operators that read and write a request's recurrent state."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from mpkc.ir import expression, index
from mpkc.ir.expression import Expr, load, parts_of, work_of
from mpkc.ir.operator import NOMINAL_COST, NamedOperands, Settings, StateAccess, Values
from mpkc.ir.regions import Region
from mpkc.ir.values import Activation, RequestState
from mpkc.ops.generated import POSITION, THREADS, ExpressionOperator, Function, grids
from mpkc.ops.tiling import split_columns
from mpkc.support.arrays import Array, ceil_div

# A load from one of these sources gives an element of the column's state, before the token or after it.
OLD_STATE, NEW_STATE = -2, -3
MAX_IN_THREAD = 16  # A thread holds a whole column of up to this many elements, and that is its share of a longer one.
MAX_LENGTH = 32 * 2 * MAX_IN_THREAD
PREFILL_BATCH = 16  # A thread that holds a whole column loads the operands of this many tokens together.


def lanes_for(functions: Iterable[Expr], element: Expr) -> int | None:
    """Returns how many lanes share a column, or None if a warp can't hold it in registers.

    Lanes that share a column each see only their own elements, so those must be read by loops that the lanes divide.
    """
    if element.extent <= MAX_IN_THREAD:
        return 1
    parts = parts_of(functions)
    loops = [part for part in parts if part.op == "reduce"]
    divided = {element, *(loop.args[0] for loop in loops)}
    undivided = [loop.args[1] for loop in loops if not divided.isdisjoint(loop.free)]
    places = {part.args[0] for part in parts if _loads_state(part)}
    is_divided = all(place in divided and place.extent == element.extent for place in places)
    if not is_divided or any(map(_loads_state, parts_of(undivided))) or element.extent > MAX_LENGTH:
        return None
    return min(1 << (ceil_div(element.extent, MAX_IN_THREAD) - 1).bit_length(), 32)


def _loads_state(part: Expr) -> bool:
    return part.op == "load" and part.detail in (OLD_STATE, NEW_STATE)


def _depends_only_on(variable: Expr, root: Expr) -> bool:
    return root.free <= {variable} and all(part.op not in ("load", "given") for part in parts_of([root]))


@dataclass(frozen=True)
class ScanSettings(Settings):
    columns: int
    length: int  # A column has this many elements.
    lanes: int
    batch: int  # This many tokens are computed before their results are stored.
    memory: int  # Unless this is 0, the state depends on no more than this many of the last tokens.
    updates: bool
    reads: bool
    polls: bool


@dataclass(frozen=True)
class Scan(ExpressionOperator):
    """Takes each request's tokens in order, with each column of its state in registers. The output has the readouts."""

    kernel = "Scan"
    header = "recurrent/scan"

    column: Expr
    element: Expr
    update: Expr | None  # This gives an element's value after the token.
    readout: Expr | None

    @property
    def state(self) -> RequestState:
        return RequestState(self.output.name, self.column.extent * self.element.extent * 4, self.output.model)

    def functions(self) -> list[Function]:
        column, functions = (self.column,), []
        if self.update:
            functions.append(Function("update", column, self.update, element=self.element, states=(OLD_STATE,)))
        if self.readout:
            functions.append(Function("read", column, self.readout, self.column, states=(OLD_STATE, NEW_STATE)))
        return functions

    def named_operands(self) -> NamedOperands:
        return {"output": self.output if self.readout else None, "sources": self.sources, "state": self.state}

    def lanes(self) -> int:
        lanes = lanes_for(filter(None, [self.update, self.readout]), self.element)
        assert lanes
        return lanes

    @property
    def batch(self) -> int:
        return PREFILL_BATCH if self.is_prefill and self.lanes() == 1 else 1

    def memory(self) -> int:
        """Returns after how many tokens nothing is left of an earlier state, or 0 if that isn't proved.

        It is for a shift register, whose elements are only moved, in a way that depends on their index alone.
        """
        if not self.update or self.element.extent > MAX_IN_THREAD:
            return 0
        sources: dict[int, int] = {}  # An element that is a copy of an old one has that one's index here.
        for place in range(self.element.extent):
            given: dict[Expr | str, Array] = {self.element: np.asarray(place)}
            value = self.update
            while value.op == "where" and _depends_only_on(self.element, value.args[0]):
                value = value.args[1 if expression.evaluate(value.args[0], given, lambda _, at: at) else 2]
            if _loads_state(value) and _depends_only_on(self.element, value.args[0]):
                sources[place] = int(expression.evaluate(value.args[0], given, lambda _, at: at))
            elif any(map(_loads_state, parts_of([value]))):
                return 0
        stale = set(range(self.element.extent))
        for tokens in range(1, self.element.extent + 1):
            if not (stale := {place for place, source in sources.items() if source in stale}):
                return tokens
        return 0

    def tiles(self, rows: int, workers: int) -> list[Region]:
        # With more tokens, the warps of a task also divide the requests, or the spans of a prompt.
        granule = (THREADS if rows == 1 else 32) // self.lanes()
        return [Region(0, rows, *columns) for columns in split_columns(self.column.extent, granule, workers)]

    def state_accesses(self, tile: Region) -> list[StateAccess]:
        return [StateAccess(self.state, tile, writes=self.update is not None)]

    def cost(self, tile: Region) -> int:
        work = work_of(filter(None, [self.update, self.readout]), [self.column]) // self.column.extent
        return NOMINAL_COST + tile.columns * (8 * self.element.extent + tile.rows * work // 8)

    def settings(self, rows: int, workers: int) -> Settings:
        return ScanSettings(
            columns=self.column.extent,
            length=self.element.extent,
            lanes=self.lanes(),
            batch=self.batch,
            memory=self.memory() if self.is_prefill and self.readout else 0,
            updates=self.update is not None,
            reads=self.readout is not None,
            polls=self.polls,
        )

    def traits(self) -> list[str]:
        return [f"a state of {self.column.extent} columns of {self.element.extent}"]

    def evaluate(self, values: Values, feeds: Mapping[str, Array]) -> Array:
        assert self.update and self.readout
        given, shape = grids(self.column, self.element), (self.column.extent, self.element.extent)
        arrays = {slot: self._flat_source(slot, values) for slot in range(len(self.sources))}
        states, readouts = dict.fromkeys((OLD_STATE, NEW_STATE), np.zeros(shape)), []

        def compute(root: Expr, token: int) -> Array:
            def read(slot: int, at: Array) -> Array:
                if slot in states:
                    return np.asarray(states[slot][given[self.column], at])
                return np.asarray(arrays[slot][token if isinstance(self.sources[slot], Activation) else 0, at])

            return np.broadcast_to(expression.evaluate(root, {**given, POSITION: np.asarray(token)}, read), (1, *shape))

        for token in range(self._row_count(values, feeds)):
            states[NEW_STATE] = compute(self.update, token)[0]
            readouts.append(compute(self.readout, token)[0, :, 0])
            states[OLD_STATE] = states[NEW_STATE]
        return np.stack(readouts)

    def _flat_source(self, slot: int, values: Values) -> Array:
        source = self.sources[slot]
        return values[source] if isinstance(source, Activation) else source.read().reshape(1, -1)


@dataclass(frozen=True)
class _OpenState(Scan):
    """Any operators may lie between a ReadState and its WriteState, so a step then has one token of a request."""

    is_one_token = True

    state_name: str

    @property
    def state(self) -> RequestState:
        return RequestState(self.state_name, self.column.extent * 4, self.output.model)

    @property
    def written(self) -> Activation:
        return Activation(f"{self.state_name}.next", self.column.extent, element="none", model=self.output.model)


@dataclass(frozen=True)
class ReadState(_OpenState):
    @staticmethod
    def of(name: str, output: Activation) -> "ReadState":
        return ReadState(name, output, (), *_variables(output), None, load(OLD_STATE, index.ZERO), output.name)

    def evaluate(self, values: Values, feeds: Mapping[str, Array]) -> Array:
        """`values` may have what the last pass over the Graph has written. Each pass gets one more token right."""
        written = values.get(self.written, np.zeros((self._row_count(values, feeds), self.output.width)))
        return np.pad(written[:-1], [(1, 0), (0, 0)])


@dataclass(frozen=True)
class WriteState(_OpenState):
    @staticmethod
    def of(name: str, read: Activation, source: Activation) -> "WriteState":
        column, element = _variables(read)
        output = Activation(f"{read.name}.next", read.width, element="none")
        return WriteState(name, output, (source,), column, element, load(0, column), None, read.name)

    def evaluate(self, values: Values, feeds: Mapping[str, Array]) -> Array:
        return values[self.inputs()[0]]


def _variables(state: Activation) -> tuple[Expr, Expr]:
    return index.loop_variable("column", state.width), index.loop_variable("element", 1)
