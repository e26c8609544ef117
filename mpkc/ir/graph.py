"""The Graph: operators over rows, in program order."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mpkc import _runtime
from mpkc.errors import InternalError
from mpkc.ir.conditions import Term
from mpkc.ir.operator import Operator
from mpkc.ir.values import Activation, Constant, Weight
from mpkc.support.arrays import Array


@dataclass(frozen=True)
class Port:
    """An input or output: any leading dimensions, then `row_shape`. In a general program there are none of those."""

    name: str
    is_output: bool
    row_shape: tuple[int, ...]
    element: str | None = None  # in a general program; as for an Activation
    is_changed: bool = False  # an input that is written in place


class Share(NamedTuple):
    wave: int
    workers: int


@dataclass(frozen=True)
class Graph:
    operators: tuple[Operator, ...]
    ports: tuple[Port, ...]  # the inputs, then the outputs
    max_context: int = 0  # of a decoder
    shares: tuple[Share, ...] = ()  # of a general program's operators, once they are in waves
    ranks: int = 1  # that each run it
    dtype: str = "bf16"  # the element of the activations and weights that have the model's type
    # In a graph of rows, the number of leading dimensions in the model's own inputs, and what their sizes must meet.
    leading_rank: int = 0
    conditions: tuple[Term, ...] = ()

    @property
    def is_general(self) -> bool:
        return self.ports[0].element is not None

    def extents(self, rows: int, workers: int) -> list[tuple[int, int]]:
        """The rows and the workers of each operator."""
        counts = [share.workers for share in self.shares] or [workers] * len(self.operators)
        return [(operator.output.rows or rows, count) for operator, count in zip(self.operators, counts, strict=True)]

    @property
    def is_decoder(self) -> bool:
        return self.max_context > 0

    @property
    def vocabulary(self) -> int:
        return self.ports[-1].row_shape[0] if self.is_decoder else 0

    def with_operators(self, operators: Iterable[Operator]) -> "Graph":
        return replace(self, operators=tuple(operators))

    def users(self) -> defaultdict[Activation, list[Operator]]:
        users = defaultdict(list)
        for operator in self.operators:
            for value in operator.inputs():
                users[value].append(operator)
        return users

    def constants(self) -> list[Constant]:
        operands = (value for operator in self.operators for value in operator.operands())
        return list(dict.fromkeys(value for value in operands if isinstance(value, Constant)))

    def weights(self) -> list[Weight]:
        return list(dict.fromkeys(piece.weight for constant in self.constants() for piece in constant.pieces))

    def values(self, feeds: Mapping[str, Array]) -> dict[Activation, Array]:
        """What each operator computes, in float64. Inputs that come in rows have one leading dimension."""
        values = {
            value: np.reshape(feeds[value.port.name], (1, -1))
            for value in self.users()
            if value.port and value.port.name in feeds
        }
        for operator in self.operators:
            values[operator.output] = operator.evaluate(values, feeds)
        return values

    def evaluate(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """The outputs, and the inputs that it changes."""
        values = self.values(feeds)
        ports = [port for port in self.ports if port.is_output or port.is_changed]
        if self.is_general:
            written = {own.output.port.name: values[own.output] for own in self.operators if own.output.port}
            return {port.name: written.get(port.name, np.empty(0)).reshape(port.row_shape) for port in ports}
        results = [
            values[own.output]
            for own in self.operators
            if own.output not in own.operands() and own.output.element != "none"
        ]
        return {port.name: rows.reshape(-1, *port.row_shape) for port, rows in zip(ports, results, strict=True)}

    def verify(self, after: str) -> None:
        users = self.users()
        defined = {value for value in users if value.port} - {operator.output for operator in self.operators}
        for operator in self.operators:
            is_inner = operator.output in operator.operands() and not operator.output.port
            faults = {
                operator.fault(): True,
                "it reads a value that no earlier operator writes": not defined.issuperset(operator.inputs()),
                "its output is written twice": operator.output in defined,
                "nothing reads its output": is_inner and not users[operator.output],
                "its float32 output has a buffer of 16-bit elements": (
                    self.dtype == "fp32" and is_inner and operator.output.element == "model"
                ),
                "it has too many operands": len(operator.operands()) > _runtime.MAX_OPERANDS,
            }
            for fault, found in faults.items():
                if fault and found:
                    raise InternalError(f"after {after}, {operator.kind} '{operator.name}' is invalid: {fault}")
            defined.add(operator.output)

    def __str__(self) -> str:
        ports = [f"{'output' if port.is_output else 'input'} {port.name}{list(port.row_shape)}" for port in self.ports]
        return "\n".join([*ports, *map(str, self.operators)]) + "\n"
