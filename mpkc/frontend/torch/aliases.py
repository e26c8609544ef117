"""Models in-place writes: each makes new nodes for every tensor that shares the memory."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mpkc.errors import UnsupportedError
from mpkc.frontend.lowering.indexing import put_slice
from mpkc.frontend.torch.aten_ops import UNSURE_VIEWS, VIEWS
from mpkc.frontend.trace.node import Node
from mpkc.frontend.trace.steps import Step
from mpkc.frontend.trace.tracer import Tracer


class Alias:
    """Tracks a tensor and its views. An alias with a base and no `view` may share the base's memory, or be a copy."""

    def __init__(self, node: Node, base: "Alias | None" = None, view: Callable[[Node], Node] | None = None) -> None:
        self._node, self._base, self._view = node, base, view
        self._views: list[Alias] = []
        self._doubt: Node | None = None  # This write may or may not have reached the tensor.
        if base:
            base._views.append(self)

    def read(self) -> Node:
        if self._doubt:
            raise UnsupportedError(
                f"{self._doubt.origin} is not supported here: it writes in place across a reshape or a conversion that "
                "may have been a copy; use view() or clone() there"
            )
        return self._node

    def write(self, t: Tracer, written: Node) -> None:
        owner, value = self, written
        while owner._base and owner._view:
            value = _written_back(t, owner._base._node, owner._view, value)
            owner = owner._base
        root = owner
        while root._base:
            root = root._base
        root._cast_doubt(written)
        owner._set(value)
        self._node = written

    def _cast_doubt(self, written: Node) -> None:
        self._doubt = written
        for view in self._views:
            view._cast_doubt(written)

    def _set(self, node: Node) -> None:
        self._node, self._doubt = node, None
        for alias in self._views:
            if alias._view:
                alias._set(alias._view(node))


def shares_memory(name: str, step: Step, arguments: list[Any], result: Any) -> bool | None:
    """Tells whether an operator's result is a view of its first tensor. None means that unknown strides decide."""
    if name in VIEWS and name not in UNSURE_VIEWS:
        return True
    if step.shares is not None or name in UNSURE_VIEWS:
        return step.shares
    # A .pt2 file doesn't record storages. Of the other operators, only an einsum that permutes gives a view.
    return name == "einsum" and len(arguments[1]) == 1 and arguments[1][0].rank == result.rank


def first_tensor(arguments: list[Any]) -> Any:
    """Returns the first Alias or Node, which may be in a list."""
    for argument in arguments:
        found = first_tensor(argument) if isinstance(argument, list) else argument
        if isinstance(found, Alias | Node):
            return found
    return None


def with_base(arguments: list[Any], base: Node) -> list[Any]:
    """Returns the arguments of a view's operator, with `base` in place of the first tensor."""
    place = next(i for i, argument in enumerate(arguments) if first_tensor([argument]))
    replaced = with_base(arguments[place], base) if isinstance(arguments[place], list) else base
    return [*arguments[:place], replaced, *arguments[place + 1 :]]


def _written_back(t: Tracer, base: Node, view: Callable[[Node], Node], value: Node) -> Node:
    # Seen from a fresh input, the view is a chain of layout changes that nothing has been folded into.
    start = t.input("a view's base", base.shape, base.kind)
    chain = [view(start)]
    while chain[-1] is not start:
        chain.append(chain[-1].inputs[0])
    for node in chain[:-1]:
        if node.op == "reshape":
            value = t.reshape(value, node.inputs[0].shape)
        elif node.op == "transpose":
            value = t.transpose(value, np.argsort(node.detail).tolist())
        elif node.op == "slice" and node.inputs[0] is start:
            value = put_slice(t, base, node.detail[0], node.detail[1], value)
        else:
            raise ValueError("it writes to an expanded tensor")
    return value
