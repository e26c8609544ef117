"""Defines how a token chooses its experts and weighs them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from mpkc.ir.operator import NamedOperands, Operator, Settings, Values
from mpkc.ir.regions import Region
from mpkc.ir.values import Activation, Constant, Layout
from mpkc.ops.tiling import row_bands
from mpkc.support.arrays import Array, ceil_div

MAX_EXPERT_GROUPS = 32  # Each has a lane.
TASK_ROWS = 8  # A task has eight compute warps, and each routes one token at a time.


@dataclass(frozen=True)
class ExpertGroups(Settings):
    """The experts form equal groups, and a token chooses only among those of the best groups."""

    expert_groups: int = 1
    kept_groups: int = 1
    group_best: int = 1  # A group's score is the sum of this many of its best keys.
    masks_with_zero: bool = False  # The experts of the other groups get the key 0, rather than -inf.

    def masked(self, keys: Array) -> Array:
        grouped = keys.reshape(len(keys), self.expert_groups, -1)
        scores = np.sort(grouped)[..., -self.group_best :].sum(-1)
        is_kept = np.argsort(np.argsort(-scores, stable=True)) < self.kept_groups
        return np.where(is_kept[..., None], grouped, 0 if self.masks_with_zero else -np.inf).reshape(keys.shape)


@dataclass(frozen=True)
class RouterSettings(Settings):
    """Holds a `Router` as constants for tasks/moe/routing.cuh, where `chosen` becomes `Op::kChosen`, and so on."""

    experts: int
    chosen: int
    sigmoid: bool
    renormalised: bool
    biased: bool
    has_scales: bool
    weighs_input: bool
    groups: ExpertGroups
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
    groups: ExpertGroups | None = None
    scales: Constant | None = None  # Each expert has a further factor for its weight.
    weighs_input: bool = False  # The weight scales an expert's input, rather than its output.

    @property
    def table(self) -> Constant | None:
        """Returns the bias, and after it the scales."""
        if not self.scales:
            return self.bias
        pieces = (*(self.bias.pieces if self.bias else ()), *self.scales.moved(0, self.experts, self.experts))
        return Constant("table", 2 * self.experts, 1, pieces)

    def scores(self, logits: Array) -> Array:
        # exp(-logaddexp(0, -x)) is a sigmoid that doesn't overflow.
        powers = np.exp(-np.logaddexp(0, -logits) if self.sigmoid else logits - logits.max(-1, keepdims=True))
        return np.asarray(powers if self.sigmoid else powers / powers.sum(-1, keepdims=True))

    def weights(self, logits: Array, experts: Array) -> Array:
        weights = np.take_along_axis(self.scores(logits), experts, -1)
        return weights / weights.sum(-1, keepdims=True) if self.renormalised else weights

    def route(self, logits: Array) -> Array:
        """Returns a row for each token: its experts' indices in ascending order, and then their weights."""
        keys = self.scores(logits) + self.bias.read() if self.bias else self.scores(logits) if self.groups else logits
        keys = self.groups.masked(keys) if self.groups else keys
        experts = np.sort(np.argsort(-keys, stable=True)[:, : self.chosen])
        scales = self.scales.read()[experts] if self.scales else 1
        return np.concatenate([experts, self.weights(logits, experts) * scales], -1)

    def settings(self, logits: Activation) -> RouterSettings:
        return RouterSettings(
            experts=self.experts,
            chosen=self.chosen,
            sigmoid=self.sigmoid,
            renormalised=self.renormalised,
            biased=bool(self.bias),
            has_scales=bool(self.scales),
            weighs_input=self.weighs_input,
            groups=self.groups or ExpertGroups(),
            float_logits=logits.element == "fp32",
        )

    def __str__(self) -> str:
        traits = ["sigmoid" if self.sigmoid else "softmax", self.renormalised and "renormalised", self.bias]
        groups = f"in {self.groups.kept_groups} of {self.groups.expert_groups} groups" if self.groups else ""
        traits += [groups, self.scales]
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
    is_prefill: bool = False  # The operator runs among the kernels of a prefill step.

    @staticmethod
    def of(name: str, logits: Activation, router: Router, is_prefill: bool) -> "Route":
        return Route(
            name, Activation(f"{logits.name}.route", 2 * router.chosen, element="fp32"), logits, router, is_prefill
        )

    @property
    def layout(self) -> Layout | None:
        return "panels" if self.is_prefill else "row_major"

    def named_operands(self) -> NamedOperands:
        return {"router_logits": self.logits, "output": self.output, "router_table": self.router.table}

    def tiles(self, rows: int, workers: int) -> list[Region]:
        return row_bands(rows, self.output.width, min(workers, ceil_div(rows, TASK_ROWS)))

    def settings(self, rows: int, workers: int) -> Settings:
        return RouteSettings(self.router.settings(self.logits), in_panels=self.is_prefill)

    def evaluate(self, values: Values, feeds: Mapping[str, Array]) -> Array:
        return self.router.route(values[self.logits])
