"""Imports a program that torch.export has just made."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import torch

from mpkc.errors import UnsupportedError
from mpkc.frontend.aten import AtenGraph, Ref, make_program
from mpkc.frontend.aten_ops import Dtype
from mpkc.frontend.program import InputSpec, Program
from mpkc.frontend.steps import Step, StoredTensor
from mpkc.ir.values import Weight


def import_exported(exported: Any, find_stored: Callable[[str], StoredTensor | None]) -> Program:
    """`find_stored` gives a parameter or buffer by its name, or None to take the program's own."""
    placeholders = {node.name: node for node in exported.graph.nodes if node.op == "placeholder"}
    own = exported.state_dict | exported.constants
    stored, specs = {}, []
    for spec in exported.graph_signature.input_specs:
        name = spec.arg.name
        if spec.target:
            found = find_stored(spec.target)
            stored[name] = stored_tensor(spec.target, own[spec.target]) if found is None else found
        elif isinstance(example := placeholders[name].meta.get("val"), torch.Tensor):
            shape = tuple(size if isinstance(size, int) else str(size) for size in example.shape)
            specs.append(InputSpec(name, dtype_of(example).kind, shape))
    return make_program(graph_of(exported.graph_module), stored, specs, {})


def dtype_of(tensor: Any) -> Dtype:
    return Dtype(str(tensor.dtype).removeprefix("torch."))


def stored_tensor(name: str, tensor: Any) -> StoredTensor:
    tensor = tensor.detach().cpu()
    is_bf16 = tensor.dtype == torch.bfloat16
    array = tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if is_bf16 else tensor.numpy()
    if tensor.is_floating_point():
        return Weight(name, array.shape, array.dtype.name, lambda: array, derived=True)
    return array  # type: ignore[no-any-return]


def graph_of(module: Any) -> AtenGraph:
    def argument(value: Any) -> Any:
        if isinstance(value, torch.fx.Node):
            held = getattr(module, value.target) if value.op == "get_attr" else None
            return graph_of(held) if isinstance(held, torch.fx.GraphModule) else Ref(value.name)
        if isinstance(value, list | tuple):
            return [argument(item) for item in value]
        return Dtype(str(value).removeprefix("torch.")) if isinstance(value, torch.dtype) else value

    inputs, steps, outputs = [], [], []
    for node in module.graph.nodes:
        if node.op == "placeholder":
            inputs.append(node.name)
        elif node.op == "output":
            outputs = argument(node.args[0])
        elif node.op == "call_function":
            keywords = {key: argument(value) for key, value in node.kwargs.items()}
            # A later getitem takes a list apart, so only a single value is a result.
            results = ("",) if isinstance(node.meta.get("val"), list | tuple) else (node.name,)
            steps.append(
                Step(operator_of(node.target), node.name, tuple(argument(node.args)), keywords, results, _shares(node))
            )
        elif node.op != "get_attr":
            raise UnsupportedError(f"the node '{node.name}' is a {node.op}, which is not supported")
    return AtenGraph(tuple(inputs), tuple(steps), tuple(outputs))


def storage_of(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)


def _shares(node: Any) -> bool | None:
    values = [source.meta.get("val") for source in (node, *node.all_input_nodes)]
    if not isinstance(values[0], torch.Tensor):
        return None
    result, *operands = (storage_of(value) for value in values if isinstance(value, torch.Tensor))
    return result in operands[:1]


def operator_of(target: Any) -> str:
    """As a .pt2 file spells it."""
    namespace = getattr(target, "namespace", None) or getattr(target, "__module__", "")
    return f"{namespace}.{getattr(target, '__name__', target)}"
