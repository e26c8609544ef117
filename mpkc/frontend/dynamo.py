"""Imports a graph that Dynamo has captured, at the sizes of one call."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from mpkc.errors import UnsupportedError, first_line
from mpkc.frontend.aten import Ref, is_known, make_program
from mpkc.frontend.aten_ops import Dtype
from mpkc.frontend.fx import dtype_of, graph_of, operator_of, storage_of, stored_tensor
from mpkc.frontend.general.anchors import LEAST_DEPTH
from mpkc.frontend.program import InputSpec, Program
from mpkc.frontend.steps import StoredTensor
from mpkc.ir.values import FLOAT_ELEMENTS, Weight

ELEMENTS = FLOAT_ELEMENTS | {name: name for name in ("int32", "int64", "bool")}
MOST_DECOMPOSITIONS = 4  # rounds; one may bring in other unknown operators
# For each operator that multiplies matrices, the argument whose last axis is summed.
_PRODUCTS = {"linear": 0, "matmul": 0, "mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1, "scaled_dot_product_attention": 0}
_PRODUCTS |= {"_native_multi_head_attention": 0, "_transformer_encoder_layer_fwd": 0}


class View(NamedTuple):
    """A tensor that the graph returns: a result of the kernel or an argument, or a view of one."""

    number: int
    is_argument: bool = False
    layout: tuple[Sequence[int], Sequence[int], int] | None = None  # sizes, strides and offset

    def of(self, arguments: Sequence[Any], results: Sequence[Any]) -> Any:
        base = (arguments if self.is_argument else results)[self.number]
        return base.as_strided(*self.layout[:2], base.storage_offset() + self.layout[2]) if self.layout else base


@dataclass(frozen=True)
class Captured:
    program: Program
    device: Any
    dtype: str
    elements: list[str]  # of the program's inputs and outputs
    inputs: list[int]  # the argument behind each of its inputs
    weights: dict[str, int]  # and behind each weight that it borrows
    results: list[tuple[tuple[int, ...], Any]]  # the shape and dtype of each of its outputs
    returned: list[Any]  # a View for each tensor
    differentiable: list[bool]


def capture(module: Any, arguments: Sequence[Any], floats: Sequence[int]) -> Captured:
    """The arguments at `floats` stand for Python numbers."""
    places = [i for i, value in enumerate(arguments) if isinstance(value, torch.Tensor) and i not in floats]
    tensors = [arguments[i] for i in places]
    if len(devices := {tensor.device for tensor in tensors}) != 1:
        raise UnsupportedError(f"its inputs must be on one device, and are on {sorted(map(str, devices))}")
    if any(type(own) not in (torch.Tensor, torch.nn.Parameter) or own.layout != torch.strided for own in tensors):
        raise UnsupportedError("one of its inputs is not a plain, dense tensor")
    if any(
        node.op == "call_module" or (node.op == "get_attr" and torch.is_tensor(getattr(module, node.target, None)))
        for node in module.graph.nodes
    ):
        raise UnsupportedError("it holds modules or tensors that Dynamo didn't make inputs")
    traced = _traced(
        module,
        [SimpleNamespace(item=own.item().__float__) if i in floats else own for i, own in enumerate(arguments)],
        places,
    )

    nodes = list(traced.graph.nodes)
    placeholders = dict(zip(places, (node for node in nodes if node.op == "placeholder"), strict=True))
    written = {storage_of(node.args[0].meta["val"]) for node in nodes if _writes(node)}
    addresses = Counter(storage_of(tensor) for tensor in tensors)
    stored: dict[str, StoredTensor] = {}
    inputs, weights, specs = [], {}, []
    for place, node in placeholders.items():
        tensor, is_written = arguments[place], storage_of(node.meta["val"]) in written
        if is_written and addresses[storage_of(tensor)] > 1:
            raise UnsupportedError("it changes an input in place that shares its memory with another")
        if _can_borrow(tensor) and not is_written:
            stored[node.name] = Weight(node.name, tuple(tensor.shape), dtype_of(tensor), None, borrowed=True)
            weights[node.name] = place
        elif node.users:
            specs.append(InputSpec(node.name, _supported_dtype(tensor).kind, tuple(tensor.shape)))
            inputs.append(place)
    for node in nodes:
        if node.op == "get_attr" and torch.is_tensor(constant := getattr(traced, node.target)):
            stored[node.name] = stored_tensor(node.name, constant)

    (device,) = devices
    results, returned = _outputs(nodes, placeholders)
    values = [node.meta["val"] for node in results]
    if any(value.device != device for value in values):
        raise UnsupportedError("it returns a tensor on another device")
    graph = replace(graph_of(traced), outputs=tuple(Ref(node.name) for node in results))
    examples = (getattr(own, "meta", {}).get("example_value") for own in module.graph.output_node().args[0])
    return Captured(
        make_program(graph, stored, specs, {}, "mpkc's docs/operators.md lists those that are"),
        device,
        _dtype(nodes),
        [ELEMENTS[_supported_dtype(tensor)] for tensor in (*(arguments[i] for i in inputs), *values)],
        inputs,
        weights,
        [(tuple(value.shape), value.dtype) for value in values],
        returned,
        [getattr(example, "requires_grad", False) and torch.is_grad_enabled() for example in examples],
    )


def _supported_dtype(tensor: Any) -> Dtype:
    if (dtype := dtype_of(tensor)) not in ELEMENTS:
        raise UnsupportedError(f"it has a tensor of {dtype}, and mpkc takes {', '.join(ELEMENTS)}")
    return dtype


def _can_borrow(tensor: Any) -> bool:
    is_weight = isinstance(tensor, torch.nn.Parameter) and dtype_of(tensor) in FLOAT_ELEMENTS and tensor.numel()
    return bool(is_weight and tensor.is_contiguous() and tensor.data_ptr() % 16 == 0)


def _writes(node: Any) -> bool:
    return (
        isinstance(node.target, torch._ops.OpOverload)
        and node.target._schema.is_mutable
        and hasattr(node.args[0], "meta")
    )


def _traced(module: Any, arguments: Sequence[Any], places: Sequence[int]) -> Any:
    """In ATen's operators, of which the unknown ones are decomposed if PyTorch can."""

    def call(*tensors: Any) -> Any:
        given = dict(zip(places, tensors, strict=True))
        return module(*(given.get(i, own) for i, own in enumerate(arguments)))

    modes = [node.args[0] for node in module.graph.nodes if node.target is torch._C._set_grad_enabled]
    if modes and modes[-1] != torch.is_grad_enabled():
        raise UnsupportedError("it turns gradients on or off for what follows it")
    table: dict[Any, Any] = {}
    first = None
    for _ in range(MOST_DECOMPOSITIONS):
        try:
            with torch.no_grad():
                trace = make_fx(call, table, tracing_mode="fake", pre_dispatch=True, _allow_non_fake_inputs=True)
                traced = trace(*(arguments[i].detach() for i in places))
        except Exception as error:  # PyTorch raises many kinds
            if first is not None:
                return first
            raise UnsupportedError(f"PyTorch can't trace it to ATen: {first_line(error)}") from error
        first = traced if first is None else first
        calls = {node.target for node in traced.graph.nodes if node.op == "call_function"}
        if not (unknown := {target for target in calls if not is_known(operator_of(target))}):
            return traced
        simpler = {own: _decomposition(own) for own in unknown - table.keys()}
        if not simpler or not all(simpler.values()):
            break
        table |= simpler
    return first


def _decomposition(target: Any) -> Any:
    if not isinstance(target, torch._ops.OpOverload):
        return None
    return target.decompose if target._can_decompose() else torch._decomp.decomposition_table.get(target)


def _outputs(nodes: Sequence[Any], placeholders: Mapping[int, Any]) -> tuple[list[Any], list[Any]]:
    """What the kernel computes, and what the graph returns. Tensors that share memory in PyTorch still do."""
    given = list(nodes[-1].args[0])
    tensors = [node for node in dict.fromkeys(given) if isinstance(node, torch.fx.Node)]
    if not all(torch.is_tensor(node.meta.get("val")) for node in tensors):
        raise UnsupportedError("it returns a number that depends on a tensor's values")
    owners = {storage_of(node.meta["val"]): node for node in reversed(nodes) if torch.is_tensor(node.meta.get("val"))}
    arguments = {node: place for place, node in placeholders.items()}
    sharers = Counter(storage_of(node.meta["val"]) for node in tensors)
    results: dict[Any, int] = {}

    def view(node: Any) -> View:
        value = node.meta["val"]
        owner = owners[storage_of(value)]
        if owner not in arguments and sharers[storage_of(value)] == 1:
            return View(results.setdefault(node, len(results)))
        base = owner.meta["val"]
        if value.dtype != base.dtype or (owner not in arguments and not base.is_contiguous()):
            raise UnsupportedError(f"several of its outputs are views of '{owner.name}', which isn't contiguous")
        layout = tuple(value.shape), value.stride(), value.storage_offset() - base.storage_offset()
        own = None if layout == (tuple(base.shape), base.stride(), 0) else layout
        return (
            View(arguments[owner], True, own)
            if owner in arguments
            else View(results.setdefault(owner, len(results)), False, own)
        )

    returned = [view(node) if isinstance(node, torch.fx.Node) else node for node in given]
    return list(results), returned


def _dtype(nodes: Sequence[Any]) -> str:
    """A 16-bit type only if PyTorch multiplies all matrices in it."""
    found = set()
    for node in nodes:
        values = [own for own in torch.utils._pytree.tree_leaves(node.meta.get("val")) if torch.is_tensor(own)]
        if node.op == "call_function" and values:
            name = operator_of(node.target).split(".")[1]
            is_deep = name in _PRODUCTS and node.args[_PRODUCTS[name]].meta["val"].shape[-1] >= LEAST_DEPTH
            if (is_deep or name.startswith(("conv", "einsum"))) and values[0].is_floating_point():
                found.add(ELEMENTS[_supported_dtype(values[0])])
            if any(own.dtype == torch.float64 for own in values):
                raise UnsupportedError(f"'{node.name}' is float64, and mpkc computes in float32")
    return found.pop() if len(found) == 1 else "fp32"
