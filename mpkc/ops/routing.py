"""Defines how a token chooses its experts and weighs them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from mpkc.ir.operator import NamedOperands, Operator, Settings, Values
from mpkc.ir.regions import Region
from mpkc.ir.values import Activation, Constant, Layout
from mpkc.ops.tiling import row_bands
from mpkc.support.arrays import Array, ceil_div

TASK_ROWS = 8  # A task has eight compute warps, and each routes one token at a time.


@dataclass(frozen=True)
class RouterSettings(Settings):
    """Holds a `Router` as constants for tasks/moe/routing.cuh, where `chosen` becomes `Op::kChosen`, and so on."""

    experts: int
    chosen: int
    sigmoid: bool
    renormalised: bool
    biased: bool
    float_logits: bool  # The logits are float32 rather than the model's 16-bit type.


@dataclass(frozen=True)
class RouteSettings(Settings):
    router: RouterSettings
    in_panels: bool  # 16-bit logits have the tiled layout of prefill steps; see runtime_cpp/abi/layout.h.


@dataclass(frozen=True)
class Router:
    """A token takes the experts with the best scores, and those scores are their weights."""

    experts: int
    chosen: int  # This is the k of top-k.
    sigmoid: bool = False  # The scores are a sigmoid rather than a softmax.
    renormalised: bool = False  # A token's weights add up to one.
    bias: Constant | None = None  # This is added to the scores for the choice, but not for the weights.

    def scores(self, logits: Array) -> Array:
        # exp(-logaddexp(0, -x)) is a sigmoid that doesn't overflow.
        powers = np.exp(-np.logaddexp(0, -logits) if self.sigmoid else logits - logits.max(-1, keepdims=True))
        return np.asarray(powers if self.sigmoid else powers / powers.sum(-1, keepdims=True))

    def weights(self, logits: Array, experts: Array) -> Array:
        weights = np.take_along_axis(self.scores(logits), experts, -1)
        return weights / weights.sum(-1, keepdims=True) if self.renormalised else weights

    def route(self, logits: Array) -> Array:
        """Returns a row for each token: its experts' indices in ascending order, and then their weights."""
        keys = self.scores(logits) + self.bias.read() if self.bias else logits
        experts = np.sort(np.argsort(-keys, stable=True)[:, : self.chosen])
        return np.concatenate([experts, self.weights(logits, experts)], -1)

    def settings(self, logits: Activation) -> RouterSettings:
        return RouterSettings(
            experts=self.experts,
            chosen=self.chosen,
            sigmoid=self.sigmoid,
            renormalised=self.renormalised,
            biased=bool(self.bias),
            float_logits=logits.element == "fp32",
        )

    def __str__(self) -> str:
        traits = ["sigmoid" if self.sigmoid else "softmax", self.renormalised and "renormalised", self.bias]
        return f"{self.chosen} of {self.experts} by {' '.join(str(trait) for trait in traits if trait)}"


@dataclass(frozen=True)
class Route(Operator):
    """Stores each token's experts and their weights, for prefill steps and for --dtype fp32.

    In a 16-bit decode step there are so few tokens that every `expert_up` task routes them all itself.
    """

    kernel = "Route"
    header = "moe/routing"

    logits: Activation
    router: Router
    wide: bool = False  # The operator runs among the kernels of a prefill step.

    @staticmethod
    def of(name: str, logits: Activation, router: Router, wide: bool) -> "Route":
        return Route(name, Activation(f"{logits.name}.route", 2 * router.chosen, element="fp32"), logits, router, wide)

    @property
    def layout(self) -> Layout | None:
        return "panels" if self.wide else "row_major"

    def named_operands(self) -> NamedOperands:
        return {"router_logits": self.logits, "output": self.output, "router_bias": self.router.bias}

    def tiles(self, rows: int, workers: int) -> list[Region]:
        return row_bands(rows, self.output.width, min(workers, ceil_div(rows, TASK_ROWS)))

    def settings(self, rows: int, workers: int) -> Settings:
        return RouteSettings(self.router.settings(self.logits), in_panels=self.wide)

    def evaluate(self, values: Values, feeds: Mapping[str, Array]) -> Array:
        return self.router.route(values[self.logits])
