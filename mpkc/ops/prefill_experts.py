"""Defines a prefill step's mixture of experts (MoE): sort the tokens by expert, two grouped matmuls, and combine.

The values between those operators lie by expert, with a row for each of a token's experts. They evaluate to what the
operators of a decode step hold.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from mpkc.ir.formula import PRODUCT, Call, evaluate
from mpkc.ir.operator import NOMINAL_COST, EpilogueSettings, NamedOperands, Settings, Values
from mpkc.ir.regions import Region
from mpkc.ir.values import Activation, Layout
from mpkc.ops.experts import ExpertDown, ExpertLinear, ExpertUp
from mpkc.ops.linear import GemmSettings
from mpkc.ops.prefill_epilogue import MatmulEnd, ResultSettings
from mpkc.ops.prefill_linear import PrefillPassSettings
from mpkc.ops.prefill_rows import PrefillOperator
from mpkc.ops.routing import Router
from mpkc.support.arrays import Array, round_up


@dataclass(frozen=True)
class SortingSettings(Settings):
    chosen: int
    experts: int
    weighs_input: bool

    @staticmethod
    def of(router: Router) -> "SortingSettings":
        return SortingSettings(router.chosen, router.experts, router.weighs_input)


@dataclass(frozen=True)
class MoeDispatchSettings(Settings):
    sorting: SortingSettings
    width: int
    tasks: int
    tile_tokens: int


@dataclass(frozen=True)
class PrefillMoeSettings(Settings):
    sorting: SortingSettings
    gemm: GemmSettings
    epilogue: EpilogueSettings  # Its width is that of one expert.
    tasks: int
    static: bool


@dataclass(frozen=True)
class MoeCombineSettings(Settings):
    sorting: SortingSettings
    result: ResultSettings
    products: int = 1


def _sorted_bytes(router: Router, rows: int, width: int) -> int:
    """Each expert's tokens begin at a multiple of 8 rows; see dispatch.cuh."""
    sorted_rows = round_up(rows * router.chosen, 8) + 8 * router.experts
    return sorted_rows * Activation("", width).row_bytes(in_panels=True)


@dataclass(frozen=True)
class MoeDispatch(PrefillOperator):
    """Every worker has one of its tasks, which lists the experts' batches and moves a share of the tokens."""

    kernel = "MoeDispatch"
    header = "moe/dispatch"
    pooled = True
    routing = "lists"

    input: Activation
    route: Activation
    places: Activation  # A token has a sorted row for each of its experts.
    router: Router
    tile_tokens: int

    def layout_of(self, value: Activation) -> Layout | None:
        return "by_expert" if value == self.output else "panels"

    def named_operands(self) -> NamedOperands:
        return {"route": self.route, "input": self.input, "output": self.output, "places": self.places}

    def side_outputs(self) -> list[Activation]:
        return [self.places]

    def tiles(self, rows: int, workers: int) -> list[Region]:
        return [Region(0, rows, 0, self.output.width)] * workers

    def regions_written(self, tile: Region) -> list[tuple[Activation, Region]]:
        return [(value, tile._replace(columns=value.width)) for value in self.outputs()]

    def buffer_bytes(self, output: Activation, rows: int, workers: int) -> int:
        return output.size_in_bytes(rows) if output == self.places else _sorted_bytes(self.router, rows, output.width)

    def settings(self, rows: int, workers: int) -> Settings:
        sorting = SortingSettings.of(self.router)
        return MoeDispatchSettings(sorting, self.output.width, tasks=workers, tile_tokens=self.tile_tokens)

    def evaluate(self, values: Values, feeds: Mapping[str, Array]) -> Array:
        return values[self.input]


@dataclass(frozen=True, kw_only=True)
class PrefillExpertLinear(PrefillOperator, ExpertLinear):
    """Its tasks divide the tiles of the batches that a MoeDispatch has listed in their workers."""

    kernel = "PrefillMoe"
    header = "moe/prefill_moe"
    pooled = True

    tile_tokens: int

    def layout_of(self, value: Activation) -> Layout | None:
        return "by_expert"

    def route(self, values: Values) -> Array:
        return values[self.logits]

    def named_operands(self) -> NamedOperands:
        operands = self.formula_operands()
        return {"weights": self.streamed, "input": self.input, "output": self.output, "epilogue_operands": operands}

    def whole_inputs(self) -> list[Activation]:
        return [self.input]

    def tiles(self, rows: int, workers: int) -> list[Region]:
        return [Region(0, rows, 0, self.output.width)] * workers

    def cost(self, tile: Region) -> int:
        return NOMINAL_COST

    def buffer_bytes(self, output: Activation, rows: int, workers: int) -> int:
        return _sorted_bytes(self.router, rows, self.expert_rows)

    def settings(self, rows: int, workers: int) -> Settings:
        return PrefillMoeSettings(
            SortingSettings.of(self.router),
            self.gemm_settings(),
            replace(self.epilogue_settings(), width=self.expert_rows),
            tasks=workers,
            static=self.static,
        )

    def prefill_pass(self) -> Settings | None:
        return PrefillPassSettings.of(self.gemm_settings(), self.tile_tokens)


@dataclass(frozen=True, kw_only=True)
class PrefillExpertUp(PrefillExpertLinear, ExpertUp):
    routing = "follows"


@dataclass(frozen=True, kw_only=True)
class PrefillExpertDown(PrefillExpertLinear, ExpertDown):
    """Its formula adds only the experts' bias. It evaluates to the weighted sum that a MoeCombine will take."""

    @staticmethod
    def before_combining(
        down: ExpertDown, input: Activation, route: Activation, tile_tokens: int
    ) -> "PrefillExpertDown":
        terms = Activation(f"{down.output.name}.terms", down.output.width, layout="by_expert")
        formula = Call("add", (PRODUCT, down.bias)) if down.bias else PRODUCT
        return PrefillExpertDown.of(
            down, output=terms, formula=formula, input=input, logits=route, tile_tokens=tile_tokens
        )

    def evaluate(self, values: Values, feeds: Mapping[str, Array]) -> Array:
        return self.weighted_sum(values)

    def formula_fault(self) -> str | None:
        return None


@dataclass(frozen=True, kw_only=True)
class MoeCombine(MatmulEnd):
    """Adds each token's terms, times their routing weights, and applies the layer's epilogue."""

    kernel = "MoeCombine"
    header = "moe/prefill_moe"

    terms: Activation
    route: Activation
    places: Activation
    router: Router

    def layout_of(self, value: Activation) -> Layout | None:
        return "by_expert" if value == self.terms else "panels"

    def named_operands(self) -> NamedOperands:
        return {"terms": self.terms, "route": self.route, "places": self.places, **self.result_operands()}

    def whole_inputs(self) -> list[Activation]:
        return [self.terms, self.route, self.places]

    def tiles(self, rows: int, workers: int) -> list[Region]:
        return self.sweep_tiles(rows, workers)

    def settings(self, rows: int, workers: int) -> Settings:
        return MoeCombineSettings(SortingSettings.of(self.router), self.result_settings())

    def evaluate(self, values: Values, feeds: Mapping[str, Array]) -> Array:
        return evaluate(self.formula, values, (values[self.terms],))
