"""Defines the form in which importers keep a model between traces."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mpkc.frontend.trace.node import Node
from mpkc.frontend.trace.tracer import Tracer
from mpkc.ir.values import Weight

# Floats stay in their file; integers and booleans are read.
StoredTensor = Weight | np.ndarray


@dataclass(frozen=True)
class Step:
    operator: str
    name: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    results: tuple[str, ...]
    shares: bool | None = None  # It tells whether the result aliases the first argument, if that is known.
    result_types: tuple[str, ...] = ()  # It is empty if the model's file gives no types.
    module: str = ""  # This is the path of its nn.Module, if the model's file says.

    @property
    def origin(self) -> str:
        """Returns the text with which messages and `mpkc inspect` point into the user's model."""
        place = f" in {self.module}" if self.module else ""
        return f"{self.operator}{place} (node '{self.name}')"


def stored_node(t: Tracer, tensor: StoredTensor) -> Node:
    return t.stored(tensor) if isinstance(tensor, Weight) else t.literal(tensor)


def type_of_stored(tensor: StoredTensor) -> str:
    return tensor.dtype if isinstance(tensor, Weight) else str(tensor.dtype.name)


def call(lowering: Callable[..., Any], t: Tracer, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """Calls the lowering, and reports an argument that it doesn't take in the model's terms, not in Python's."""
    try:
        return lowering(t, *arguments, **keywords)
    except TypeError:
        inspect.signature(lowering).bind(t, *arguments, **keywords)
        raise
