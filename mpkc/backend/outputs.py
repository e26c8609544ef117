"""Builds a graph's return values from the kernel's results, with eager mode's strides, aliasing and gradients."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from mpkc.backend.gradients import Place, Recipe, attach
from mpkc.errors import UnsupportedError
from mpkc.frontend.torch.dry_run import Layout
from mpkc.frontend.torch.dynamo import Captured
from mpkc.frontend.torch.fx import storage_of

MAX_DIFFERENTIABLE = 16  # The backward pass runs the graph again for each such result.

# An edge of the autograd graph is a node and the number of its output, or None and the id of a leaf.
_Edge: TypeAlias = tuple[Any, int]


class _View(NamedTuple):
    """Describes a view of the value at `parent`. Its offset is relative to that value's."""

    parent: int
    layout: Layout
    detaches: bool = False  # A detached view shares only the memory, and autograd doesn't treat it as a view.

    def make(self, values: list[Any], arguments: Sequence[Any]) -> Any:
        parent = values[self.parent]
        shape, strides, offset = self.layout
        view = parent.as_strided(shape, strides, parent.storage_offset() + offset)
        return view.detach() if self.detaches else view


class _Differentiable(NamedTuple):
    """Stands for the value at `result`, with a grad_fn that leads to the values at `sources`."""

    result: int
    sources: list[int]
    recipe: Recipe

    def make(self, values: list[Any], arguments: Sequence[Any]) -> Any:
        return attach(self.recipe, arguments, values[self.result], [values[source] for source in self.sources])


class Outputs:
    """A call's values are its arguments, the kernel's results, the graph's constants, and one more for each step."""

    def __init__(self, module: Any, captured: Captured) -> None:
        planner = _Planner(module, captured)
        self._constants, self._steps, self._returned = captured.constants, planner.steps, planner.returned
        first_result = len(captured.dry_run.arguments)
        results = list(range(first_result, first_result + len(captured.results)))
        self.are_the_results = not self._steps and self._returned == results
        self.need_gradients = any(isinstance(step, _Differentiable) for step in self._steps)

    def make(self, arguments: Sequence[Any], results: list[Any]) -> list[Any]:
        values = [*arguments, *results, *self._constants]
        for step in self._steps:
            values.append(step.make(values, arguments))
        return [values[number] for number in self._returned]


class _Planner:
    """Derives the steps from the dry run, whose tensors are all fakes."""

    def __init__(self, module: Any, captured: Captured) -> None:
        self._module = module
        arguments, returned = captured.dry_run.arguments, captured.dry_run.returned
        self._values = [*arguments, *captured.results, *captured.constants]
        self.steps: list[_View | _Differentiable] = []
        self._memory = {storage_of(value): i for i, value in enumerate(self._values) if torch.is_tensor(value)}
        self._unused_results = set(range(len(arguments), len(arguments) + len(captured.results)))
        # Tensors are told apart by identity. These tables give each known tensor's value number and its place.
        self._numbers = {id(value): i for i, value in enumerate(arguments) if torch.is_tensor(value)}
        self._places = {i: Place(i, is_argument=True) for i in self._numbers.values()}
        self._by_edge = {_edge(arguments[i]): i for i in self._numbers.values() if arguments[i].requires_grad}

        wanted = {id(value): (value, Place(i)) for i, value in enumerate(returned) if torch.is_tensor(value)}
        views_of = Counter(id(tensor._base) for tensor, _ in wanted.values())
        for tensor, place in list(wanted.values()):
            if (base := tensor._base) is not None and views_of[id(base)] > 1:
                wanted.setdefault(id(base), (base, place._replace(base_layout=Layout.of(base))))
        for tensor, place in sorted(wanted.values(), key=lambda pair: _age(pair[0])):
            if id(tensor) not in self._numbers:
                self._add(tensor, place)
        if (count := sum(isinstance(step, _Differentiable) for step in self.steps)) > MAX_DIFFERENTIABLE:
            raise UnsupportedError(
                f"{count} of its results need gradients, and {MAX_DIFFERENTIABLE} may; call it under torch.no_grad()"
            )
        constants = iter(range(len(arguments) + len(captured.results), len(self._values)))
        self.returned = [self._numbers[id(value)] if torch.is_tensor(value) else next(constants) for value in returned]

    def _add(self, tensor: Any, place: Place) -> None:
        if tensor.grad_fn and not torch.is_grad_enabled():
            raise UnsupportedError("it turns gradients on inside torch.no_grad()")
        if tensor.requires_grad and not tensor.grad_fn and (torch.is_grad_enabled() or tensor._base is None):
            raise UnsupportedError("it returns a new leaf, or a view made under torch.no_grad(), that requires grad")
        if id(tensor._base) in self._numbers:
            parent = self._parent_of(tensor) if tensor.grad_fn else self._numbers[id(tensor._base)]
            number = self._view(parent, tensor, detaches=False)
        else:
            number = self._alias(tensor)
            if tensor.grad_fn:
                sources = self._sources_of(tensor)
                recipe = Recipe(self._module, place, tuple(self._places[source] for source in sources))
                number = self._step(_Differentiable(number, sources, recipe), tensor)
        self._numbers[id(tensor)] = number
        self._places[number] = place
        if tensor.grad_fn:
            self._by_edge[_edge(tensor)] = number

    def _alias(self, tensor: Any) -> int:
        """Returns a value that has the tensor's memory and layout, but that autograd doesn't treat as a view."""
        number = self._memory[storage_of(tensor)]
        if number in self._unused_results and self._values[number] is tensor:
            self._unused_results.remove(number)
            return number
        return self._view(number, tensor, detaches=True)

    def _view(self, parent: int, tensor: Any, detaches: bool) -> int:
        if tensor.dtype != self._values[parent].dtype:
            raise UnsupportedError("it returns a view that reads the bits of one type as another")
        layout = Layout.of(tensor)._replace(offset=tensor.storage_offset() - self._values[parent].storage_offset())
        return self._step(_View(parent, layout, detaches), tensor)

    def _step(self, step: _View | _Differentiable, tensor: Any) -> int:
        self.steps.append(step)
        self._values.append(tensor)
        return len(self._values) - 1

    def _parent_of(self, view: Any) -> int:
        """Returns the nearest value that the view was taken from. as_strided must have the same gradient."""
        edge = _edge(view)
        while edge not in self._by_edge:
            node = edge[0]
            if not node or isinstance(node, torch.autograd.function.BackwardCFunction) or len(_next_edges(node)) != 1:
                raise UnsupportedError("it returns a view whose gradient is not that of its base")
            (edge,) = _next_edges(node)
        parent = self._by_edge[edge]
        if Layout.of(self._values[parent]).may_overlap:
            raise UnsupportedError("it returns a view of an expanded tensor that needs gradients")
        return parent

    def _sources_of(self, tensor: Any) -> list[int]:
        sources = set()
        seen = set()
        pending = _next_edges(tensor.grad_fn)
        while pending:
            edge = pending.pop()
            if edge in self._by_edge:
                sources.add(self._by_edge[edge])
            elif (node := edge[0]) is None:
                raise UnsupportedError("it makes a new leaf that requires grad")
            elif node not in seen:
                seen.add(node)
                pending += _next_edges(node)
        return sorted(sources)


def _edge(tensor: Any) -> _Edge:
    return (tensor.grad_fn, tensor.output_nr) if tensor.grad_fn else (None, id(tensor))


def _next_edges(node: Any) -> list[_Edge]:
    edges = [(next_node, number) for next_node, number in node.next_functions if next_node]
    return [_edge(edge[0].variable) if hasattr(edge[0], "variable") else edge for edge in edges]


def _age(tensor: Any) -> tuple[int, bool]:
    """Returns a sort key under which each tensor follows its base and the tensors that its gradient flows to."""
    return tensor.grad_fn._sequence_nr() if tensor.grad_fn else -1, tensor._base is not None
