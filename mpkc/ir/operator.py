"""Defines the interface of an operator."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import ClassVar, NamedTuple, TypeAlias

from mpkc.ir.formula import Call, Formula, tensors_of, vectors_of, walk
from mpkc.ir.regions import Region
from mpkc.ir.tgraph import Exchange, Routing
from mpkc.ir.values import Activation, Constant, Layout, Operand, State
from mpkc.support.arrays import Array

# A task's operands come in the order of its descriptor. A sequence is a run of any length, and its name refers to the
# first place of that run.
NamedOperands: TypeAlias = Mapping[str, Operand | Sequence[Operand | None] | None]
Values: TypeAlias = Mapping[Activation, Array]

# A task that loads no weights is taken to cost as much as streaming this many bytes.
NOMINAL_COST = 16384


@dataclass(frozen=True)
class Settings:
    """Holds a kernel's compile-time constants. Each kernel has its own subclass.

    The field `head_dim` becomes `Op::kHeadDim`. A field is an int, a float, a bool, an enum, or another `Settings`,
    whose constants join those of its parent. None gives no constant.
    """


@dataclass(frozen=True)
class EpilogueSettings(Settings):
    width: int  # The output has this many columns.
    tensors: int  # The epilogue reads this many activations.
    vectors: int  # This many constants follow them, each with one value per column.
    float_operands: int  # Bit i is set if the i-th of those operands is float32.
    operands_in_panels: bool  # The 16-bit activations that it reads lie in panels.


class StateAccess(NamedTuple):
    """Describes a use of memory that outlasts the operator."""

    state: State
    region: Region
    writes: bool
    is_early: bool = False  # The loader makes this access without waiting for the task's event.


def _as_run(entry: Operand | Sequence[Operand | None] | None) -> Sequence[Operand | None]:
    return [entry] if entry is None or isinstance(entry, Operand) else entry


def flatten(named: NamedOperands) -> list[Operand | None]:
    return [operand for entry in named.values() for operand in _as_run(entry)]


@dataclass(frozen=True)
class Operator(ABC):
    """Maps each row of a step to a row of `output`.

    Its tasks run the C++ template `kernel`, which `device/tasks/{header}.cuh` defines.
    """

    kernel: ClassVar[str]
    header: ClassVar[str]
    data_dependent: ClassVar[bool] = False  # The duration of its tasks depends on the requests.
    pooled: ClassVar[bool] = False  # Tasks with equal tiles divide them at run time.
    routing: ClassVar[Routing | None] = None
    is_one_token: ClassVar[bool] = False  # It limits a step to one token of each request.
    beside_next: ClassVar[bool] = False  # It leaves workers to the next operator, and runs at the same time.

    name: str = field(compare=False)  # This names the node that it came from.
    output: Activation

    @property
    def kind(self) -> str:
        return re.sub(r"\B([A-Z])", r"_\1", type(self).__name__).lower()

    @property
    def layout(self) -> Layout | None:
        """Returns the layout of the kernel's inputs and outputs of the model's type, or None for either."""
        return "row_major"

    def layout_of(self, value: Activation) -> Layout | None:
        """Operators that turn one layout into another override this."""
        return self.layout

    @property
    def exchange(self) -> Exchange | None:
        return None

    @abstractmethod
    def named_operands(self) -> NamedOperands:
        """The kernel finds the operand named `norm_weight` at the index `Op::kNormWeight`."""

    def operands(self) -> list[Operand | None]:
        return flatten(self.named_operands())

    def operand_indices(self) -> dict[str, int]:
        """Returns the index in `operands()` of each name's operand, or of the first of its run."""
        indices, index = {}, 0
        for name, entry in self.named_operands().items():
            indices[name] = index
            index += len(_as_run(entry))
        return indices

    @abstractmethod
    def settings(self, rows: int, workers: int) -> Settings: ...

    def prefill_pass(self) -> Settings | None:
        """A prefill matmul's kernel is only its epilogue and its tiles. These select the pass that computes them."""
        return None

    @abstractmethod
    def evaluate(self, values: Values, feeds: Mapping[str, Array]) -> Array:
        """Computes the reference result in float64. For a decoder, the rows are the positions of one sequence."""

    def tiles(self, rows: int, workers: int) -> list[Region]:
        """Partitions the output, with repeats if the operator is pooled. By default, each row gets a task."""
        return [Region(row, 1, 0, self.output.width) for row in range(rows)]

    def regions_read(self, tile: Region) -> list[tuple[Activation, Region]]:
        return [(value, tile._replace(column=0, columns=value.width)) for value in self.inputs()]

    def regions_written(self, tile: Region) -> list[tuple[Activation, Region]]:
        return [(self.output, tile)]

    def state_accesses(self, tile: Region) -> list[StateAccess]:
        """Declares how a task uses its KV caches and recurrent states. Dependencies follow from these too."""
        return []

    def polled_inputs(self) -> list[Activation]:
        """Returns the inputs that its tasks poll until they have been written, instead of waiting for an event."""
        return []

    def side_outputs(self) -> list[Activation]:
        """Returns the values that it defines besides `output`. They have no reference result."""
        return []

    def outputs(self) -> list[Activation]:
        return [self.output, *self.side_outputs()]

    def cost(self, tile: Region) -> int:
        return NOMINAL_COST

    def buffer_bytes(self, output: Activation, rows: int, workers: int) -> int:
        """Returns the size of the buffer for one of its outputs."""
        return output.size_in_bytes(rows)

    def norm_weights(self) -> list[Constant]:
        """Returns the vectors that scale rather than shift, so that random weights keep them near one."""
        return []

    def inputs(self) -> list[Activation]:
        return self._inputs

    @cached_property
    def _inputs(self) -> list[Activation]:
        activations = (value for value in self.operands() if isinstance(value, Activation))
        outputs = self.outputs()
        return list(dict.fromkeys(value for value in activations if value not in outputs))

    def traits(self) -> list[str]:
        """Describes the operator in a few words for `mpkc inspect`. Equal layers have equal traits."""
        return []

    def fault(self) -> str | None:
        """Says why its shapes don't agree, or returns None if they do."""
        return None

    def __str__(self) -> str:
        parts = []
        for attribute in fields(self)[2:]:
            value = getattr(self, attribute.name)
            if value != attribute.default:
                parts.append(f"{attribute.name}={' '.join(map(str, value)) if isinstance(value, tuple) else value}")
        return f"{self.output}[{self.output.width}] = {self.kind}({', '.join(parts)})"


@dataclass(frozen=True)
class FormulaOperator(Operator):
    """Applies an elementwise formula as its epilogue."""

    formula: Formula

    def formula_operands(self) -> list[Activation | Constant]:
        return [*tensors_of(self.formula), *vectors_of(self.formula)]

    def epilogue_settings(self) -> EpilogueSettings:
        is_float32 = (operand.element == "fp32" for operand in self.formula_operands())
        return EpilogueSettings(
            width=self.output.width,
            tensors=len(tensors_of(self.formula)),
            vectors=len(vectors_of(self.formula)),
            float_operands=sum(bit << i for i, bit in enumerate(is_float32)),
            operands_in_panels=self.layout == "panels",
        )

    def whole_inputs(self) -> list[Activation]:
        """Returns the inputs of which each task reads entire rows."""
        return []

    def regions_read(self, tile: Region) -> list[tuple[Activation, Region]]:
        whole = [(value, tile._replace(column=0, columns=value.width)) for value in self.whole_inputs()]
        return whole + [(value, tile) for value in tensors_of(self.formula)]

    def norm_weights(self) -> list[Constant]:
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
