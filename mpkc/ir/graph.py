"""The Graph: operators over rows, in program order."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from mpkc import _runtime
from mpkc.errors import InternalError
from mpkc.ir.operator import Operator
from mpkc.ir.values import Activation, Array, Constant, Weight


@dataclass(frozen=True)
class Port:
    """An input or output: any leading dimensions, then `row_shape`."""

    name: str
    is_output: bool
    row_shape: tuple[int, ...]


@dataclass(frozen=True)
class Graph:
    operators: tuple[Operator, ...]
    ports: tuple[Port, ...]  # the inputs, then the outputs
    max_context: int = 0  # of a decoder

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

    def evaluate(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """The outputs in float64, for inputs with one leading dimension."""
        values: dict[Activation, Array] = {}
        for operator in self.operators:
            values[operator.output] = operator.evaluate(values, feeds)
        results = [values[operator.output] for operator in self.operators if operator.output not in operator.operands()]
        ports = [port for port in self.ports if port.is_output]
        return {port.name: rows.reshape(-1, *port.row_shape) for port, rows in zip(ports, results, strict=True)}

    def verify(self, after: str) -> None:
        users = self.users()
        defined: set[Activation] = set()
        for operator in self.operators:
            faults = {
                operator.fault(): True,
                "it reads a value that no earlier operator writes": not defined.issuperset(operator.inputs()),
                "its output is written twice": operator.output in defined,
                "nothing reads its output": operator.output in operator.operands() and not users[operator.output],
                "it has too many operands": len(operator.operands()) > _runtime.MAX_OPERANDS,
            }
            for fault, found in faults.items():
                if fault and found:
                    raise InternalError(f"after {after}, {operator.kind} '{operator.name}' is invalid: {fault}")
            defined.add(operator.output)

    def __str__(self) -> str:
        ports = [f"{'output' if port.is_output else 'input'} {port.name}{list(port.row_shape)}" for port in self.ports]
        return "\n".join([*ports, *map(str, self.operators)]) + "\n"
