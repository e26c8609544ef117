"""What every importer gives: a model that can be traced at any input sizes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from mpkc.errors import UnsupportedError
from mpkc.frontend.node import Kind, Node
from mpkc.frontend.tracer import Tracer


@dataclass(frozen=True)
class InputSpec:
    name: str
    kind: Kind
    shape: tuple[int | str, ...]  # a free dimension is its name


@dataclass(frozen=True)
class Program:
    inputs: tuple[InputSpec, ...]
    output_names: tuple[str, ...]
    trace: Callable[[Tracer, Sequence[Node]], list[Node]]


def refuse_unknown(operators: Iterable[tuple[str, str]]) -> None:
    """Takes the (operator, node) of each that its importer doesn't know."""
    first: dict[str, str] = {}
    for operator, node in operators:
        first.setdefault(operator, node)
    if first:
        listed = ", ".join(f"{operator} (node '{node}')" for operator, node in first.items())
        raise UnsupportedError(f"the model uses operators that are not supported: {listed}")
