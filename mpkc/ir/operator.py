"""What every operator defines."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import ClassVar, TypeAlias

from mpkc.ir.formula import Call, Formula, tensors_of, vectors_of, walk
from mpkc.ir.regions import Region
from mpkc.ir.tgraph import Exchange, Routing
from mpkc.ir.values import Activation, Constant, Operand
from mpkc.support.arrays import Array

# The constants of a task's `Op` struct, without their `k`.
Settings: TypeAlias = dict[str, int | float | bool]
Values: TypeAlias = Mapping[Activation, Array]

# What a task that loads no weights is taken to cost, in bytes streamed meanwhile.
NOMINAL_COST = 16384


@dataclass(frozen=True)
class Operator(ABC):
    """Maps each row of a step to a row of `output`. Its task is the template `device/tasks/{header}.cuh`."""

    header: ClassVar[str]
    data_dependent: ClassVar[bool] = False  # how long its tasks take depends on the requests
    pooled: ClassVar[bool] = False  # tasks with equal tiles divide them at run time
    routing: ClassVar[Routing | None] = None
    beside_next: ClassVar[bool] = False  # it leaves workers to the next operator, and runs at the same time

    name: str = field(compare=False)  # of the node that it came from
    output: Activation

    @property
    def kind(self) -> str:
        return re.sub(r"\B([A-Z])", r"_\1", type(self).__name__).lower()

    @property
    def exchange(self) -> Exchange | None:
        return None

    @abstractmethod
    def operands(self) -> list[Operand | None]:
        """In the order of the task's header."""

    @abstractmethod
    def settings(self, rows: int, workers: int) -> Settings: ...

    @abstractmethod
    def evaluate(self, values: Values, feeds: Mapping[str, Array]) -> Array:
        """Its meaning in float64. For a decoder the rows are the positions of one sequence."""

    def tiles(self, rows: int, workers: int) -> list[Region]:
        """A partition of the output, with repeats if it is pooled. By default, a task for each row."""
        return [Region(row, 1, 0, self.output.width) for row in range(rows)]

    def regions_read(self, tile: Region) -> list[tuple[Activation, Region]]:
        return [(value, tile._replace(column=0, columns=value.width)) for value in self.inputs()]

    def polled_inputs(self) -> list[Activation]:
        """Those that its tasks read until they have been written."""
        return []

    def overwritten(self) -> tuple[Activation, ...]:
        """Beside its output."""
        return ()

    def cost(self, tile: Region) -> int:
        return NOMINAL_COST

    def output_row_bytes(self, workers: int) -> int:
        return self.output.row_bytes()

    def gains(self) -> list[Constant]:
        """The vectors that scale rather than shift, so that random weights keep them near one."""
        return []

    def inputs(self) -> list[Activation]:
        return self._inputs

    @cached_property
    def _inputs(self) -> list[Activation]:
        activations = (value for value in self.operands() if isinstance(value, Activation))
        return list(dict.fromkeys(value for value in activations if value != self.output))

    def traits(self) -> list[str]:
        """What it does, in a few words for `mpkc inspect`. Those of equal layers are equal."""
        return []

    def fault(self) -> str | None:
        """Why its shapes don't agree."""
        return None

    def __str__(self) -> str:
        parts = []
        for own in fields(self)[2:]:
            value = getattr(self, own.name)
            if value != own.default:
                parts.append(f"{own.name}={' '.join(map(str, value)) if isinstance(value, tuple) else value}")
        return f"{self.output}[{self.output.width}] = {self.kind}({', '.join(parts)})"


@dataclass(frozen=True)
class FormulaOperator(Operator):
    """Ends with an elementwise formula, whose operands follow its own."""

    formula: Formula

    def formula_operands(self) -> list[Activation | Constant]:
        return [*tensors_of(self.formula), *vectors_of(self.formula)]

    def formula_settings(self) -> Settings:
        counts = {"Tensors": len(tensors_of(self.formula)), "Vectors": len(vectors_of(self.formula))}
        is_float32 = (operand.element == "fp32" for operand in self.formula_operands())
        return {
            "Width": self.output.width,
            **counts,
            "FloatOperands": sum(bit << i for i, bit in enumerate(is_float32)),
        }

    def whole_inputs(self) -> list[Activation]:
        """Those of which each task reads entire rows."""
        return []

    def regions_read(self, tile: Region) -> list[tuple[Activation, Region]]:
        whole = [(value, tile._replace(column=0, columns=value.width)) for value in self.whole_inputs()]
        return whole + [(value, tile) for value in tensors_of(self.formula)]

    def gains(self) -> list[Constant]:
        scalings = [part for part in walk(self.formula) if isinstance(part, Call) and part.function in ("mul", "div")]
        return [argument for call in scalings for argument in call.arguments if isinstance(argument, Constant)]

    def traits(self) -> list[str]:
        functions = dict.fromkeys(part.function for part in walk(self.formula) if isinstance(part, Call))
        return [f"with {' '.join(functions)}"] if functions else []

    def fault(self) -> str | None:
        return self.formula_fault()

    def formula_fault(self) -> str | None:
        widths = [value.width for value in tensors_of(self.formula)] + [v.rows for v in vectors_of(self.formula)]
        return "its formula has an operand of another width" if set(widths) - {self.output.width} else None
