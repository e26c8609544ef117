"""A mixture of experts: two linears whose matrices a router chooses for each row.

A constant here holds all experts, one after another, each padded to whole groups of rows. Between the two operators a
row has a slot for each of its experts, in rising order, which is already multiplied by that expert's weight.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from mpkc._runtime import MAX_OPERANDS
from mpkc.ir.formula import evaluate, substitute, vectors_of
from mpkc.ir.operator import NOMINAL_COST, Settings, Values
from mpkc.ir.regions import Region
from mpkc.ir.values import Activation, Constant, Operand, Workspace
from mpkc.ops.linear import GROUP_ROWS, Linear
from mpkc.ops.routing import Router
from mpkc.ops.wide import PASS_GROUPS, SHORT_PASS_GROUPS, Wide
from mpkc.support.arrays import Array, ceil_div, round_up

OWN_OPERANDS = 3  # that end the list of each of these operators
MOST_AHEAD_BYTES = 20 << 20  # they must stay in L2 while the experts stream through it


@dataclass(frozen=True, kw_only=True)
class ExpertLinear(Linear):
    header = "moe/experts"

    router: Router
    logits: Activation  # in a wide step, the result of a Route
    static: bool = False  # each expert belongs to the same tasks, whichever are chosen

    @property
    def expert_rows(self) -> int:
        return self.matrices[0].rows // self.router.experts

    @property
    def expert_groups(self) -> int:
        return self.expert_rows * len(self.matrices) // GROUP_ROWS

    def whole_inputs(self) -> list[Activation]:
        return [self.input, self.logits]

    def traits(self) -> list[str]:
        shape = f"{self.expert_rows * len(self.matrices)}x{self.matrices[0].columns}"
        return [f"{self.router.chosen} of {self.router.experts} experts of {shape}", *super().traits()[1:]]

    def route(self, values: Values) -> Array:
        return self.router.route(values[self.logits])

    def _ending_with(self, operands: list[Operand | None], *own: Operand | None) -> list[Operand | None]:
        return [*operands, *[None] * (MAX_OPERANDS - OWN_OPERANDS - len(operands)), self.logits, *own]

    def _expert_settings(self, workers: int) -> Settings:
        slots = self.output if isinstance(self, ExpertUp) else self.input
        own: Settings = {"SlotWidth": slots.width // self.router.chosen, "Tasks": workers, "Static": self.static}
        return self.router.settings(self.logits) | own | {"Depth": self.matrices[0].columns}

    def _batches(self, values: Values) -> Iterator[tuple[range, Array, Array, Array]]:
        """For each chosen expert: its rows of the constants, the rows that chose it, their slots and their weights."""
        experts, weights = np.split(self.route(values), 2, -1)
        for expert in np.unique(experts).astype(int):
            rows, slots = np.nonzero(experts == expert)
            first = expert * self.expert_rows
            yield range(first, first + self.expert_rows), rows, slots, weights[rows, slots, None]


@dataclass(frozen=True, kw_only=True)
class ExpertUp(ExpertLinear):
    """Every worker has one of its tasks, which routes the rows and takes an equal share of the chosen experts."""

    pooled = True
    routing = "lists"

    ahead: Constant | None = None  # a matrix that is needed soon, and is fetched while the router runs

    def operands(self) -> list[Operand | None]:
        return self._ending_with(super().operands(), self.router.bias, self.ahead)

    def tiles(self, rows: int, workers: int) -> list[Region]:
        return [Region(0, rows, 0, self.output.width)] * workers

    def cost(self, tile: Region) -> int:
        return NOMINAL_COST

    def _task_groups(self, rows: int, workers: int) -> int:
        most_chosen = min(rows * self.router.chosen, self.router.experts)
        return min(ceil_div(most_chosen * self.expert_groups, workers), self.expert_groups)

    def settings(self, rows: int, workers: int) -> Settings:
        ahead = min(self.ahead.size_in_bytes, MOST_AHEAD_BYTES) // workers // 16 * 16 if self.ahead else 0
        return super().settings(rows, workers) | self._expert_settings(workers) | {"AheadBytes": ahead}

    def evaluate(self, values: Values, feeds: Mapping[str, Array]) -> Array:
        x = self.norm.apply(values[self.input]) if self.norm else values[self.input]
        output = np.zeros((len(x), self.router.chosen, self.expert_rows))
        for own, rows, slots, weights in self._batches(values):
            formula = substitute(self.formula, {vector: vector.select(own) for vector in vectors_of(self.formula)})
            products = tuple(x[rows] @ matrix.select(own).read().T for matrix in self.matrices)
            output[rows, slots] = evaluate(formula, {}, products) * weights
        return output.reshape(len(x), -1)

    def fault(self) -> str | None:
        constants = {
            (own.rows, own.columns if own.kind == "matrix" else self.input.width)
            for own in (*self.matrices, *vectors_of(self.formula))
        }
        fits = constants == {(self.router.experts * self.output.width // self.router.chosen, self.input.width)}
        return None if fits and self.expert_rows % GROUP_ROWS == 0 else "a constant doesn't fit its experts"


@dataclass(frozen=True, kw_only=True)
class ExpertDown(ExpertLinear):
    """The formula of the sum over a row's slots. Its tasks use the list that its ExpertUp left in their worker."""

    routing = "follows"

    bias: Constant | None = None

    def operands(self) -> list[Operand | None]:
        return self._ending_with(
            [*self.matrices, self.input, self.output, self.bias, *self.formula_operands()], *self._workspaces()
        )

    def _workspaces(self) -> tuple[Operand | None, Operand | None]:
        return None, None

    def settings(self, rows: int, workers: int) -> Settings:
        return super().settings(rows, workers) | self._expert_settings(workers) | {"HasBias": bool(self.bias)}

    def evaluate(self, values: Values, feeds: Mapping[str, Array]) -> Array:
        (matrix,), x = self.matrices, values[self.input]
        x, total = x.reshape(len(x), self.router.chosen, -1), np.zeros((len(x), self.expert_rows))
        for own, rows, slots, weights in self._batches(values):
            total[rows] += x[rows, slots, : matrix.columns] @ matrix.select(own).read().T
            total[rows] += weights * self.bias.select(own).read() if self.bias else 0
        return evaluate(self.formula, values, (total[:, : self.output.width],))

    def fault(self) -> str | None:
        slots = self.router.chosen * round_up(self.matrices[0].columns, GROUP_ROWS)
        fits = (self.input.width, self.expert_rows) == (slots, round_up(self.output.width, GROUP_ROWS))
        return self.formula_fault() if fits else "its matrix doesn't fit its experts"


@dataclass(frozen=True, kw_only=True)
class WideExpertLinear(Wide, ExpertLinear):
    """The tasks of both operators divide the chosen experts' passes among them at run time."""

    header = "moe/wide_experts"
    pooled = True

    def route(self, values: Values) -> Array:
        return values[self.logits]

    def tiles(self, rows: int, workers: int) -> list[Region]:
        return [Region(0, rows, 0, self.output.width)] * workers

    def cost(self, tile: Region) -> int:
        return NOMINAL_COST

    def settings(self, rows: int, workers: int) -> Settings:
        groups = min(ceil_div(self.router.experts * self.expert_groups, workers), self.expert_groups)
        size = PASS_GROUPS if groups > SHORT_PASS_GROUPS else SHORT_PASS_GROUPS
        own: Settings = {"Groups": size, "Products": len(self.matrices), "Packed": self.matrices[0].packed}
        has_bias = isinstance(self, ExpertDown) and bool(self.bias)
        return self.formula_settings() | self._expert_settings(workers) | own | {"HasBias": has_bias}


@dataclass(frozen=True, kw_only=True)
class WideExpertUp(WideExpertLinear, ExpertUp):
    pass


@dataclass(frozen=True, kw_only=True)
class WideExpertDown(WideExpertLinear, ExpertDown):
    def _workspaces(self) -> tuple[Operand | None, Operand | None]:
        # No two of these operators run at once, so all layers share them.
        terms = Workspace("terms", "activation", self.router.chosen * self.expert_rows * 2, for_each_row=True)
        return terms, replace(terms, kind="counts", size_in_bytes=ceil_div(self.expert_groups, SHORT_PASS_GROUPS) * 4)
