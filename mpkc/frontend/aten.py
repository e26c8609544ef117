"""Traces an ATen graph, whether it came from a .pt2 file or from torch.export itself."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mpkc.errors import UnsupportedError
from mpkc.frontend.aten_ops import ASSERTIONS, FRESH, PLACEMENT_KEYWORDS, SIZE_FUNCTIONS, VIEWS
from mpkc.frontend.node import Node
from mpkc.frontend.program import InputSpec, Program, refuse_unknown
from mpkc.frontend.steps import Step, StoredTensor, call, stored_node
from mpkc.frontend.tracer import Tracer

# They run a subgraph under a mode that changes no result beyond rounding.
WRAPPERS = {"higher_order.wrap_with_set_grad_enabled", "higher_order.wrap_with_autocast"}


@dataclass(frozen=True)
class Ref:
    """An argument that is the value of this name."""

    name: str


@dataclass(frozen=True)
class AtenGraph:
    """A step's operator is "aten.add.Tensor", "_operator.add" or the like."""

    inputs: tuple[str, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Any, ...]

    def all_steps(self) -> Iterator[Step]:
        for step in self.steps:
            yield step
            for argument in step.arguments:
                yield from argument.all_steps() if isinstance(argument, AtenGraph) else ()


def make_program(graph: AtenGraph, stored: Mapping[str, StoredTensor], specs: Sequence[InputSpec]) -> Program:
    """Each input of the graph is in `stored` or `specs`, or is unused."""
    refuse_unknown((step.operator, step.name) for step in graph.all_steps() if not _is_known(step.operator))
    outputs = [value.name for value in graph.outputs if isinstance(value, Ref)]

    def trace(t: Tracer, inputs: Sequence[Node]) -> list[Node]:
        values = {name: stored_node(t, tensor) for name, tensor in stored.items()}
        values |= {spec.name: node for spec, node in zip(specs, inputs, strict=True)}
        frame = _Frame(t, values)
        frame.run(graph)
        for name in outputs:
            if not isinstance(frame.values.get(name), Node):
                raise UnsupportedError(f"the output '{name}' is not supported: it is not a tensor that mpkc computes")
        return [frame.values[name] for name in outputs]

    return Program(tuple(specs), tuple(outputs), trace)


def _short(operator: str) -> str:
    return operator.split(".")[1] if operator.startswith("aten.") else ""


def _is_known(operator: str) -> bool:
    name = _short(operator)
    in_aten = name in VIEWS or name in ASSERTIONS or name in FRESH or name.removesuffix("_") in FRESH
    return in_aten or operator in SIZE_FUNCTIONS or operator in WRAPPERS


class _Frame:
    def __init__(self, t: Tracer, values: Mapping[str, Any]) -> None:
        self.t = t
        self.values = dict(values)
        # The names of each tensor that no view shares; only such a tensor may be changed in place.
        self.private: dict[str, list[str]] = {}

    def run(self, graph: AtenGraph) -> None:
        for step in graph.steps:
            if _short(step.operator) not in ASSERTIONS:
                with self.t.at(step.operator, step.name):
                    self._run_step(step)

    def _resolve(self, value: Any) -> Any:
        if isinstance(value, Ref) and value.name not in self.values:
            raise ValueError(f"the value '{value.name}' is not available")
        if isinstance(value, list | tuple):
            return [self._resolve(item) for item in value]
        return self.values[value.name] if isinstance(value, Ref) else value

    def _run_step(self, step: Step) -> None:
        name, arguments = _short(step.operator), self._resolve(step.arguments)
        keywords = {key: self._resolve(v) for key, v in step.keywords.items() if key not in PLACEMENT_KEYWORDS}
        read = [value.name for value in step.arguments if isinstance(value, Ref)]
        if name in FRESH:
            self._bind(step, call(FRESH[name], self.t, arguments, keywords))
            self.private[step.results[0]] = [step.results[0]]
        elif name and name not in VIEWS:
            if read[0] not in self.private:
                raise ValueError("it changes an input, a buffer or a view in place")
            names = self.private[step.results[0]] = self.private[read[0]]
            names.append(step.results[0])
            result = call(FRESH[name.removesuffix("_")], self.t, arguments, keywords)
            self.values |= dict.fromkeys(names, self.t.cast(result, arguments[0].kind))
        else:
            for shared in {alias for value in read for alias in self.private.get(value, ())}:
                del self.private[shared]
            if step.operator in WRAPPERS:
                self._bind(step, self._run_wrapped(arguments))
            elif name:
                self._bind(step, call(VIEWS[name], self.t, arguments, keywords))
            else:
                self._bind(step, SIZE_FUNCTIONS[step.operator](*arguments))

    def _run_wrapped(self, arguments: list[Any]) -> list[Any]:
        place, graph = next((i, value) for i, value in enumerate(arguments) if isinstance(value, AtenGraph))
        frame = _Frame(self.t, dict(zip(graph.inputs, arguments[place + 1 :], strict=True)))
        frame.run(graph)
        return list(frame._resolve(graph.outputs))

    def _bind(self, step: Step, result: Any) -> None:
        """The step's own name stands for a whole list, and its results for the items."""
        self.values[step.name] = result
        self.values.update(zip(step.results, result if isinstance(result, list) else [result], strict=False))
