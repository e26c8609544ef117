"""Defines a mixture of experts (MoE): two linears whose matrices a router chooses for each token.

A constant here holds all experts, one after another, each padded to whole groups of rows. Between the two operators a
token has a slot for each of its experts, in rising order. Each slot is already multiplied by its expert's weight.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from mpkc._runtime import MAX_OPERANDS
from mpkc.ir.formula import evaluate, substitute, vectors_of
from mpkc.ir.operator import NOMINAL_COST, NamedOperands, Settings, Values, flatten
from mpkc.ir.regions import Region
from mpkc.ir.tgraph import Routing
from mpkc.ir.values import Activation, Constant
from mpkc.ops.linear import GROUP_ROWS, DecodePassSettings, Linear
from mpkc.ops.routing import Router, RouterSettings
from mpkc.support.arrays import Array, ceil_div, round_up

MAX_AHEAD_BYTES = 20 << 20  # Prefetched bytes must stay in L2 while the experts stream through it.
ROUTER_OPERANDS = 3  # An MoE task's last operands are the router's logits and up to two others.


@dataclass(frozen=True)
class MoeSettings(Settings):
    """Both MoE kernels of a decode step share these settings."""

    router: RouterSettings
    slot_width: int  # One expert's result has this many columns between the two operators.
    tasks: int
    static: bool


@dataclass(frozen=True)
class DecodeMoeUpSettings(Settings):
    decode_pass: DecodePassSettings
    moe: MoeSettings
    ahead_bytes: int  # Each task prefetches this much of the `ahead` matrix.


@dataclass(frozen=True)
class DecodeMoeDownSettings(Settings):
    decode_pass: DecodePassSettings
    moe: MoeSettings
    has_bias: bool


@dataclass(frozen=True, kw_only=True)
class ExpertLinear(Linear):
    router: Router
    logits: Activation  # In a prefill step, this is the result of a Route.
    static: bool = False  # Each expert belongs to the same tasks, whichever experts are chosen.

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

    def _with_router(self, gemm: NamedOperands, last: NamedOperands) -> NamedOperands:
        """The router's logits have the same place in every MoE task, whatever its epilogue reads."""
        unused = [None] * (MAX_OPERANDS - len(flatten(gemm)) - ROUTER_OPERANDS)
        return {**gemm, "unused": unused, "router_logits": self.logits, **last}

    def _moe_settings(self, workers: int) -> MoeSettings:
        slots = self.output if isinstance(self, ExpertUp) else self.input
        return MoeSettings(
            self.router.settings(self.logits),
            slot_width=slots.width // self.router.chosen,
            tasks=workers,
            static=self.static,
        )

    def _batches(self, values: Values) -> Iterator[tuple[range, Array, Array, Array]]:
        """Yields each chosen expert's rows of the constants, and its tokens with their slots and weights."""
        experts, weights = np.split(self.route(values), 2, -1)
        for expert in np.unique(experts).astype(int):
            rows, slots = np.nonzero(experts == expert)
            first = expert * self.expert_rows
            yield range(first, first + self.expert_rows), rows, slots, weights[rows, slots, None]


@dataclass(frozen=True, kw_only=True)
class ExpertUp(ExpertLinear):
    """Every worker has one of its tasks, which routes the tokens and takes an equal part of the chosen experts."""

    kernel = "DecodeMoeUp"
    header = "moe/decode_moe_up"
    pooled = True
    routing: ClassVar[Routing | None] = "lists"

    ahead: Constant | None = None  # This matrix is needed soon, so it is prefetched while the router runs.
    ahead_weights: int = 0  # At most this many of its weights are.

    def named_operands(self) -> NamedOperands:
        return self._with_router(super().named_operands(), {"router_table": self.router.table, "ahead": self.ahead})

    def tiles(self, rows: int, workers: int) -> list[Region]:
        return [Region(0, rows, 0, self.output.width)] * workers

    def cost(self, tile: Region) -> int:
        return NOMINAL_COST

    def _task_groups(self, rows: int, workers: int) -> int:
        max_chosen = min(rows * self.router.chosen, self.router.experts)
        return min(ceil_div(max_chosen * self.expert_groups, workers), self.expert_groups)

    def settings(self, rows: int, workers: int) -> Settings:
        matrix = self.ahead
        size = matrix.size_in_bytes * self.ahead_weights // (matrix.rows * matrix.columns) if matrix else 0
        ahead = min(size, MAX_AHEAD_BYTES) // workers // 16 * 16
        return DecodeMoeUpSettings(self.pass_settings(rows, workers), self._moe_settings(workers), ahead_bytes=ahead)

    def evaluate(self, values: Values, feeds: Mapping[str, Array]) -> Array:
        x = self.norm.apply(values[self.input]) if self.norm else values[self.input]
        output = np.zeros((len(x), self.router.chosen, self.expert_rows))
        for expert, rows, slots, weights in self._batches(values):
            formula = substitute(self.formula, {vector: vector.select(expert) for vector in vectors_of(self.formula)})
            before, after = (weights, 1) if self.router.weighs_input else (1, weights)
            products = tuple(x[rows] * before @ matrix.select(expert).read().T for matrix in self.matrices)
            output[rows, slots] = evaluate(formula, {}, products) * after
        return output.reshape(len(x), -1)

    def fault(self) -> str | None:
        constants = {
            (constant.rows, constant.columns if constant.kind == "matrix" else self.input.width)
            for constant in (*self.matrices, *vectors_of(self.formula))
        }
        fits = constants == {(self.router.experts * self.output.width // self.router.chosen, self.input.width)}
        return None if fits and self.expert_rows % GROUP_ROWS == 0 else "a constant doesn't fit its experts"


@dataclass(frozen=True, kw_only=True)
class ExpertDown(ExpertLinear):
    """Sums a token's slots, then applies the epilogue. Its tasks use the list that ExpertUp left in their worker."""

    kernel = "DecodeMoeDown"
    header = "moe/decode_moe_down"
    routing = "follows"

    bias: Constant | None = None

    def named_operands(self) -> NamedOperands:
        gemm: NamedOperands = {
            "weights": self.matrices,
            "input": self.input,
            "output": self.output,
            "bias": self.bias,
            "epilogue_operands": self.formula_operands(),
        }
        return self._with_router(gemm, {})

    def settings(self, rows: int, workers: int) -> Settings:
        return DecodeMoeDownSettings(
            self.pass_settings(rows, workers), self._moe_settings(workers), has_bias=bool(self.bias)
        )

    def weighted_sum(self, values: Values) -> Array:
        (matrix,), x = self.matrices, values[self.input]
        x, total = x.reshape(len(x), self.router.chosen, -1), np.zeros((len(x), self.expert_rows))
        for expert, rows, slots, weights in self._batches(values):
            total[rows] += x[rows, slots, : matrix.columns] @ matrix.select(expert).read().T
            total[rows] += weights * self.bias.select(expert).read() if self.bias else 0
        return total[:, : self.output.width]

    def evaluate(self, values: Values, feeds: Mapping[str, Array]) -> Array:
        return evaluate(self.formula, values, (self.weighted_sum(values),))

    def fault(self) -> str | None:
        slots = self.router.chosen * round_up(self.matrices[0].columns, GROUP_ROWS)
        fits = (self.input.width, self.expert_rows) == (slots, round_up(self.output.width, GROUP_ROWS))
        return self.formula_fault() if fits else "its matrix doesn't fit its experts"
