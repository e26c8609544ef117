"""Traces an ATen graph, whether it came from a .pt2 file or from torch.export itself."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mpkc.errors import UnsupportedError
from mpkc.frontend.aliases import Alias, first_tensor, shares_memory, with_base
from mpkc.frontend.aten_ops import ASSERTIONS, FRESH, PLACEMENT_KEYWORDS, SIZE_FUNCTIONS, VIEWS
from mpkc.frontend.node import Node
from mpkc.frontend.program import InputSpec, Program, refuse_unknown
from mpkc.frontend.steps import Step, StoredTensor, call, stored_node
from mpkc.frontend.tracer import Change, Tracer
from mpkc.limits import MOST_NODES, require_within

# They run a subgraph under a mode that changes no result beyond rounding.
WRAPPERS = {"higher_order.wrap_with_set_grad_enabled", "higher_order.wrap_with_autocast"}
# And these switch such a mode.
MODES = {"torch._C._set_grad_enabled", *(f"torch.amp.autocast_mode._{way}_autocast" for way in ("enter", "exit"))}
REMEDY = "save program.run_decompositions() instead, which spells many in simpler ones, or export without that part"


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


def make_program(
    graph: AtenGraph,
    stored: Mapping[str, StoredTensor],
    specs: Sequence[InputSpec],
    written: Mapping[int, str],
    remedy: str = REMEDY,
) -> Program:
    """Each input of the graph is in `stored` or `specs`, or is unused. Some outputs are `written` back to inputs."""
    require_within(sum(1 for _ in graph.all_steps()), MOST_NODES, "the model has {} nodes")
    refuse_unknown(((step.operator, step.name) for step in graph.all_steps() if not is_known(step.operator)), remedy)
    known = {*stored, *(spec.name for spec in specs)}
    if any(i >= len(graph.outputs) or name not in known for i, name in written.items()):
        raise UnsupportedError("the model changes something that is neither a buffer nor a tensor among its inputs")
    returned = [value.name for i, value in enumerate(graph.outputs) if isinstance(value, Ref) and i not in written]
    names = tuple(
        f"{name}.{returned[:i].count(name)}" if name in returned[:i] else name for i, name in enumerate(returned)
    )

    def trace(t: Tracer, inputs: Sequence[Node]) -> list[Node]:
        given = {name: t.states.get(name) or stored_node(t, tensor) for name, tensor in stored.items()}
        given |= {spec.name: node for spec, node in zip(specs, inputs, strict=True)}
        tensors = {name: Alias(node) for name, node in given.items()}
        frame = _Frame(t, tensors)
        frame.run(graph)
        results = {i: getattr(graph.outputs[i], "name", "") for i in written}
        for name in (*returned, *results.values()):
            if not isinstance(frame.values.get(name), Alias):
                raise UnsupportedError(f"the output '{name}' is not supported: it is not a tensor that mpkc computes")
        final = {name: tensor.read() for name, tensor in tensors.items()}
        final |= {name: frame.values[results[i]].read() for i, name in written.items()}
        t.changes = {name: Change(given[name], node) for name, node in final.items() if node is not given[name]}
        return [frame.values[name].read() for name in returned]

    return Program(tuple(specs), names, trace)


def _short(operator: str) -> str:
    return operator.split(".")[1] if operator.startswith(("aten.", "transformers.")) else ""


def _functional(name: str) -> str:
    """Of an operator that works in place."""
    return name.replace("__i", "__") if name.endswith("__") else name.removesuffix("_")


def is_known(operator: str) -> bool:
    name = _short(operator)
    in_aten = name in VIEWS or name in ASSERTIONS or name in FRESH or _functional(name) in FRESH
    return in_aten or operator in SIZE_FUNCTIONS or operator in WRAPPERS or operator in MODES


def _nodes(value: Any) -> Any:
    return value.read() if isinstance(value, Alias) else list(map(_nodes, value)) if isinstance(value, list) else value


def _mapped(result: Any, make: Callable[[Node, int | None], Alias]) -> Any:
    if isinstance(result, list):
        return [make(node, index) for index, node in enumerate(result)]
    return make(result, None) if isinstance(result, Node) else result


class _Frame:
    def __init__(self, t: Tracer, values: Mapping[str, Any]) -> None:
        self.t = t
        self.values = dict(values)

    def run(self, graph: AtenGraph) -> None:
        for step in graph.steps:
            if _short(step.operator) not in ASSERTIONS and step.operator not in MODES:
                with self.t.at(step.operator, step.name):
                    # The step's own name stands for a whole list, and its results for the items.
                    self.values[step.name] = result = self._result(step)
                    self.values.update(
                        zip(step.results, result if isinstance(result, list) else [result], strict=False)
                    )

    def _resolve(self, value: Any) -> Any:
        if isinstance(value, Ref) and value.name not in self.values:
            raise ValueError(f"the value '{value.name}' is not available")
        if isinstance(value, list | tuple):
            return [self._resolve(item) for item in value]
        return self.values[value.name] if isinstance(value, Ref) else value

    def _result(self, step: Step) -> Any:
        name, given = _short(step.operator), self._resolve(step.arguments)
        if step.operator in WRAPPERS:
            return self._run_wrapped(given)
        if not name:
            return SIZE_FUNCTIONS[step.operator](*given)
        arguments = _nodes(given)
        keywords = {key: _nodes(self._resolve(v)) for key, v in step.keywords.items() if key not in PLACEMENT_KEYWORDS}
        lowering = VIEWS.get(name) or FRESH.get(name) or FRESH[_functional(name)]
        result = call(lowering, self.t, arguments, keywords)
        if name not in VIEWS and name not in FRESH:
            given[0].write(self.t, self.t.cast(result, arguments[0].kind))
            return given[0]
        if (shares := shares_memory(name, step, arguments, result)) is False:
            return _mapped(result, lambda node, _: Alias(node))

        def view(node: Node, index: int | None) -> Alias:
            def again(base: Node) -> Any:
                found = lowering(self.t, *with_base(arguments, base), **keywords)
                return found if index is None else found[index]

            return Alias(node, first_tensor(given), again if shares else None)

        return _mapped(result, view)

    def _run_wrapped(self, arguments: list[Any]) -> list[Any]:
        place, graph = next((i, value) for i, value in enumerate(arguments) if isinstance(value, AtenGraph))
        frame = _Frame(self.t, dict(zip(graph.inputs, arguments[place + 1 :], strict=True)))
        frame.run(graph)
        return list(frame._resolve(graph.outputs))
