"""What every importer gives: a model that can be traced at any input sizes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mpkc import _runtime
from mpkc.errors import UnsupportedError
from mpkc.frontend.node import WIDE_TYPES, Kind, Node, kind_of
from mpkc.frontend.tracer import Tracer


@dataclass(frozen=True)
class InputSpec:
    name: str
    kind: Kind
    shape: tuple[int | str, ...]  # a free dimension is its name

    def shape_at(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(sizes[size] if isinstance(size, str) else size for size in self.shape)

    @staticmethod
    def of(name: str, dtype: np.dtype[Any], shape: tuple[int | str, ...]) -> "InputSpec":
        if dtype.name not in WIDE_TYPES:
            raise UnsupportedError(f"the input '{name}' is {dtype.name}; export with int32 or int64 in its place")
        return InputSpec(name, kind_of(dtype), shape)


@dataclass(frozen=True)
class Program:
    inputs: tuple[InputSpec, ...]
    output_names: tuple[str, ...]
    trace: Callable[[Tracer, Sequence[Node]], list[Node]]

    @property
    def free_sizes(self) -> list[str]:
        return list(dict.fromkeys(size for spec in self.inputs for size in spec.shape if isinstance(size, str)))

    @property
    def has_cache(self) -> bool:
        """Were it a decoder."""
        return any(spec.kind == "float" for spec in self.inputs)

    def require_ports(self) -> None:
        names = [*(spec.name for spec in self.inputs), *self.output_names]
        if not self.inputs or len(names) < 2 or len(set(names)) != len(names) or len(names) > _runtime.MAX_PORTS:
            raise UnsupportedError(f"a model needs inputs and outputs of different names, {_runtime.MAX_PORTS} at most")


def refuse_unknown(operators: Iterable[tuple[str, str]], remedy: str) -> None:
    """Takes the (operator, node) of each that its importer doesn't know."""
    first: dict[str, str] = {}
    for operator, node in operators:
        first.setdefault(operator, node)
    if first:
        listed = ", ".join(f"{operator} (node '{node}')" for operator, node in first.items())
        raise UnsupportedError(f"the model uses operators that are not supported: {listed}; {remedy}")
