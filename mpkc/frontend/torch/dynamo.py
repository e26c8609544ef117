"""Imports a graph that Dynamo has captured, at the sizes of one call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from mpkc.errors import UnsupportedError, first_line
from mpkc.frontend.general.anchors import MIN_DEPTH
from mpkc.frontend.torch.aten import Ref, is_known, make_program
from mpkc.frontend.torch.aten_ops import Dtype
from mpkc.frontend.torch.dry_run import DryRun, Layout, as_in_eager, dry_run, fake_arguments, fills_storage
from mpkc.frontend.torch.fx import dtype_of, graph_of, operator_of, storage_of, stored_tensor
from mpkc.frontend.trace.program import InputSpec, Program
from mpkc.frontend.trace.steps import Step, StoredTensor
from mpkc.ir.values import FLOAT_ELEMENTS, Weight

ELEMENTS = FLOAT_ELEMENTS | {name: name for name in ("int32", "int64", "bool")}
MAX_DECOMPOSITIONS = 4  # Decomposition takes several rounds, since each may bring in other unknown operators.
# For each operator that multiplies matrices, this gives the argument whose last axis is K.
_PRODUCTS = {"linear": 0, "matmul": 0, "mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1, "scaled_dot_product_attention": 0}
_PRODUCTS |= {"_native_multi_head_attention": 0, "_transformer_encoder_layer_fwd": 0}


@dataclass(frozen=True)
class Captured:
    program: Program
    device: Any
    dtype: str
    elements: list[str]  # These are the types of the program's inputs and outputs.
    inputs: list[int]  # This gives the argument behind each of the program's inputs.
    weights: dict[str, int]  # This gives the argument behind each weight that the program borrows.
    dry_run: DryRun
    results: list[Any]  # Each output of the program fills the storage of one of these fakes, in memory order.
    constants: list[Any]  # These are the graph's return values that aren't tensors.


def capture(module: Any, arguments: Sequence[Any], floats: Sequence[int]) -> Captured:
    """The arguments at `floats` stand for Python numbers."""
    places = [i for i, value in enumerate(arguments) if isinstance(value, torch.Tensor) and i not in floats]
    tensors = [arguments[i] for i in places]
    if len(devices := {tensor.device for tensor in tensors}) != 1:
        raise UnsupportedError(f"its inputs must be on one device, and are on {sorted(map(str, devices))}")
    if any(
        type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided for tensor in tensors
    ):
        raise UnsupportedError("one of its inputs is not a plain, dense tensor")
    if any(
        node.op == "call_module" or (node.op == "get_attr" and torch.is_tensor(getattr(module, node.target, None)))
        for node in module.graph.nodes
    ):
        raise UnsupportedError("it holds modules or tensors that Dynamo didn't make inputs")
    if any(tensor.is_neg() or torch._C._functorch.is_functorch_wrapped_tensor(tensor) for tensor in tensors):
        raise UnsupportedError("one of its inputs is a lazily negated view, or is inside a transform of torch.func")
    calls = {_name_of(node.target) for node in module.graph.nodes if node.op.startswith("call")}
    if any("storage_offset" in name for name in calls):
        raise UnsupportedError("it reads a tensor's storage offset")
    if any(name.endswith(("_increment_nesting", "_enter_dual_level")) for name in calls):
        raise UnsupportedError("it uses a transform of torch.func, or forward-mode differentiation")
    given = [
        SimpleNamespace(item=value.item().__float__) if i in floats else value for i, value in enumerate(arguments)
    ]
    eager = dry_run(module, given)
    traced = _traced(module, fake_arguments(given), places)

    nodes = list(traced.graph.nodes)
    placeholders = dict(zip(places, (node for node in nodes if node.op == "placeholder"), strict=True))
    written = {storage_of(node.args[0].meta["val"]) for node in nodes if _writes(node)}
    stored: dict[str, StoredTensor] = {}
    inputs, weights, specs = [], {}, []
    for place, node in placeholders.items():
        tensor = arguments[place]
        is_written = place in eager.written or storage_of(node.meta["val"]) in written
        if is_written and Layout.of(tensor).may_overlap:
            raise UnsupportedError("it changes an expanded input in place")
        if _can_borrow(tensor) and not is_written:
            stored[node.name] = Weight(node.name, tuple(tensor.shape), dtype_of(tensor), None, borrowed=True)
            weights[node.name] = place
        elif node.users:
            specs.append(InputSpec(node.name, _supported_dtype(tensor).kind, tuple(tensor.shape)))
            inputs.append(place)
    for node in nodes:
        if node.op == "get_attr" and torch.is_tensor(constant := getattr(traced, node.target)):
            if isinstance(constant, torch._subclasses.FakeTensor):
                raise UnsupportedError("it computes a tensor in a way that PyTorch can't trace to ATen")
            stored[node.name] = stored_tensor(node.name, constant)

    (device,) = devices
    results = _results(nodes, eager)
    values = [value for _, value in results]
    if any(value.device != device for value in values):
        raise UnsupportedError("it returns a tensor on another device")
    # A port is contiguous, so each result is permuted into the order that eager mode gives it in memory.
    graph = graph_of(traced)
    steps = tuple(_in_memory_order(node, value) for node, value in results)
    graph = replace(graph, steps=graph.steps + steps, outputs=tuple(Ref(step.name) for step in steps))
    return Captured(
        make_program(graph, stored, specs, {}, "mpkc's docs/operators.md lists those that are"),
        device,
        _dtype(nodes),
        [ELEMENTS[_supported_dtype(tensor)] for tensor in (*(arguments[i] for i in inputs), *values)],
        inputs,
        weights,
        eager,
        values,
        [value for value in nodes[-1].args[0] if not isinstance(value, torch.fx.Node)],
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


class _Traceable(torch.fx.Interpreter):  # type: ignore[misc]
    """A trace would lose track of `tensor.data`, so that becomes `tensor.detach()`."""

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return args[0].detach() if _name_of(target) == "_get_data_attr" else super().call_function(target, args, kwargs)


def _name_of(target: Any) -> str:
    return str(getattr(target, "__name__", target))


def _traced(module: Any, arguments: Sequence[Any], places: Sequence[int]) -> Any:
    """Traces the graph to ATen operators, and decomposes the unknown ones if PyTorch can."""

    def call(*tensors: Any) -> Any:
        given = dict(zip(places, tensors, strict=True))
        return _Traceable(module).run(*(given.get(i, argument) for i, argument in enumerate(arguments)))

    table: dict[Any, Any] = {torch.ops.aten.dropout.default: _dropout}
    first = None
    for _ in range(MAX_DECOMPOSITIONS):
        try:
            with torch.no_grad(), as_in_eager(arguments[places[0]].device):
                trace = make_fx(call, table, tracing_mode="fake", pre_dispatch=True, _allow_non_fake_inputs=True)
                traced = trace(*(arguments[i] for i in places))
        except Exception as error:  # PyTorch raises many kinds of exception.
            if first is not None:
                return first
            raise UnsupportedError(f"PyTorch can't trace it to ATen: {first_line(error)}") from error
        first = traced if first is None else first
        calls = {node.target for node in traced.graph.nodes if node.op == "call_function"}
        if not (unknown := {target for target in calls if not is_known(operator_of(target))}):
            return traced
        simpler = {target: _decomposition(target) for target in unknown - table.keys()}
        if not simpler or not all(simpler.values()):
            break
        table |= simpler
    return first


def _dropout(x: Any, p: float, train: bool) -> Any:
    """Eager dropout returns its input when it drops nothing, whereas a trace would record a copy."""
    return NotImplemented if train and p else x


def _decomposition(target: Any) -> Any:
    if not isinstance(target, torch._ops.OpOverload) or torch.Tag.inplace_view in target.tags:
        return None
    if target._can_decompose():
        return target.decompose
    found = torch._decomp.decomposition_table.get(target)
    returns_alias = any(result.alias_info for result in target._schema.returns)
    return _with_new_memory(found) if found and not returns_alias else found


def _with_new_memory(decomposition: Callable[..., Any]) -> Callable[..., Any]:
    """A decomposition that has nothing to do may return its operand, where the operator makes a copy."""

    def copying(*arguments: Any, **keywords: Any) -> Any:
        operands = torch.utils._pytree.tree_leaves((arguments, keywords))
        storages = {storage_of(operand) for operand in operands if torch.is_tensor(operand)}
        return torch.utils._pytree.tree_map_only(
            torch.Tensor,
            lambda result: result.clone() if storage_of(result) in storages else result,
            decomposition(*arguments, **keywords),
        )

    return copying


def _results(nodes: Sequence[Any], eager: DryRun) -> list[tuple[Any, Any]]:
    """Returns a node that fills each new storage that the graph returns, and the dry run's tensor for that node."""
    sharers: dict[int, list[tuple[Any, Any]]] = {}
    for node, value in zip(nodes[-1].args[0], eager.returned, strict=True):
        if torch.is_tensor(value):
            sharers.setdefault(storage_of(value), []).append((node, value))
        elif isinstance(node, torch.fx.Node):
            raise UnsupportedError("it returns a number that depends on a tensor's values")
    for argument in filter(torch.is_tensor, eager.arguments):
        sharers.pop(storage_of(argument), None)
    return [_filling(nodes, pairs) for pairs in sharers.values()]


def _filling(nodes: Sequence[Any], sharers: Sequence[tuple[Any, Any]]) -> tuple[Any, Any]:
    """Takes the returned nodes of one storage. If each is only a part of it, a node that isn't returned fills it."""
    for node, value in sorted(sharers, key=lambda pair: pair[1]._base is not None):
        if not all(type(size) is int for size in value.shape):
            raise UnsupportedError(f"the shape of '{node.name}' depends on a tensor's values")
        if fills_storage(value):
            return node, value
    node, value = sharers[0]
    view = node.meta["val"]
    is_as_eager = all(_places(returned.meta["val"]) == _places(fake) for returned, fake in sharers)
    for other in nodes if is_as_eager else ():
        base = other.meta.get("val")
        is_sharer = torch.is_tensor(base) and storage_of(base) == storage_of(view) and base.dtype == value.dtype
        if is_sharer and fills_storage(base):
            return other, value.detach().as_strided(*Layout.of(base))
    raise UnsupportedError(f"it returns '{node.name}', a view of memory that no operator of the graph fills")


def _places(tensor: Any) -> tuple[Any, ...]:
    """Returns a key that is equal for tensors which lay their elements out alike in storages of the same size."""
    strides = [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    return strides, tensor.storage_offset(), tensor.untyped_storage().nbytes()


def _in_memory_order(node: Any, value: Any) -> Step:
    name = f"{node.name}.result"
    return Step("aten.permute.default", name, (Ref(node.name), Layout.of(value).memory_order), {}, (name,))


def _dtype(nodes: Sequence[Any]) -> str:
    """Returns a 16-bit type only if PyTorch does all matmuls in it."""
    found = set()
    for node in nodes:
        values = [value for value in torch.utils._pytree.tree_leaves(node.meta.get("val")) if torch.is_tensor(value)]
        if node.op == "call_function" and values:
            name = operator_of(node.target).split(".")[1]
            is_deep = name in _PRODUCTS and node.args[_PRODUCTS[name]].meta["val"].shape[-1] >= MIN_DEPTH
            if (is_deep or name.startswith(("conv", "einsum"))) and values[0].is_floating_point():
                found.add(ELEMENTS[_supported_dtype(values[0])])
            if any(value.dtype == torch.float64 for value in values):
                raise UnsupportedError(f"'{node.name}' is float64, and mpkc computes in float32")
    return found.pop() if len(found) == 1 else "fp32"
