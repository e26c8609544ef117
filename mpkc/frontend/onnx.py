"""Imports an ONNX model."""

import logging
from collections import ChainMap
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
from onnx import AttributeProto, helper, inliner

from mpkc.errors import ModelFileError, UnsupportedError
from mpkc.frontend import onnx_attributes, onnx_opsets, onnx_quantized
from mpkc.frontend.node import Node, kind_of
from mpkc.frontend.onnx_file import all_nodes, count_nodes, read_model, source_of
from mpkc.frontend.onnx_ops import OPERATORS
from mpkc.frontend.onnx_remedies import remedy_for
from mpkc.frontend.program import InputSpec, Program, refuse_unknown
from mpkc.frontend.steps import Step, StoredTensor, call, stored_node
from mpkc.frontend.tracer import Tracer
from mpkc.ir.values import Weight
from mpkc.limits import MOST_NODES, require_within

log = logging.getLogger("mpkc")

BRANCH = "If"


@dataclass(frozen=True)
class _Body:
    """A graph, or a branch of one."""

    stored: dict[str, StoredTensor]
    steps: tuple[Step, ...]
    outputs: tuple[str, ...]
    opset: int
    reads: frozenset[str]  # the names that it and its branches use


def import_onnx(path: Path) -> Program:
    model = read_model(path)
    require_within(count_nodes(model), MOST_NODES, "the model has {} nodes")
    if model.functions:
        model = inliner.inline_local_functions(model)
    used = [(_operator(node), _name(node)) for node in all_nodes(model.graph)]
    unknown = [(operator, node) for operator, node in used if operator not in OPERATORS and operator != BRANCH]
    refuse_unknown(unknown, remedy_for(operator for operator, _ in unknown))
    opset = onnx_opsets.opset_of(model)
    model = onnx_opsets.upgrade(model, path)
    initialized = {tensor.name for tensor in model.graph.initializer}
    specs = tuple(_spec(value) for value in model.graph.input if value.name not in initialized)
    body = _body(model.graph, {"", *(spec.name for spec in specs)}, ChainMap(), opset, path)
    if count := sum(operator in (onnx_quantized.MATMUL, onnx_quantized.GATHER) for operator, _ in used):
        log.warning("%d quantized weights are expanded to --dtype, and take the time and memory of such weights", count)

    def trace(t: Tracer, inputs: Sequence[Node]) -> list[Node]:
        return _trace(t, body, {spec.name: node for spec, node in zip(specs, inputs, strict=True)})

    return Program(specs, body.outputs, trace)


def _lowering(operator: str, opset: int) -> Callable[..., Any]:
    return onnx_opsets.lowering_at(opset, operator, OPERATORS[operator])


def _operator(node: onnx.NodeProto) -> str:
    return str(node.op_type if node.domain in onnx_opsets.STANDARD_DOMAINS else f"{node.domain}.{node.op_type}")


def _name(node: onnx.NodeProto) -> str:
    return str(node.name or "".join(node.output[:1]))


def _dtype(code: int, name: str) -> Any:
    try:
        dtype = helper.tensor_dtype_to_np_dtype(code)
        kind_of(dtype)
    except (KeyError, UnsupportedError) as error:
        raise UnsupportedError(f"'{name}' must be a tensor of floats, integers or booleans") from error
    return dtype


def _spec(value: onnx.ValueInfoProto) -> InputSpec:
    tensor = value.type.tensor_type
    dtype = _dtype(tensor.elem_type, value.name)
    if not tensor.HasField("shape"):
        raise UnsupportedError(f"the input '{value.name}' has no shape")
    sizes: list[int | str] = []
    for axis, dim in enumerate(tensor.shape.dim):
        # transformers' exporter writes fixed sizes as names.
        fixed = int(dim.dim_param) if dim.dim_param.isdecimal() else dim.dim_value if dim.HasField("dim_value") else -1
        sizes.append(fixed if fixed >= 0 else dim.dim_param or f"{value.name}.{axis}")
    return InputSpec.of(value.name, dtype, tuple(sizes))


def _tensor(tensor: onnx.TensorProto, name: str, path: Path) -> Weight:
    return Weight(name, tuple(tensor.dims), _dtype(tensor.data_type, name).name, source_of(tensor, path))


def _stored(tensor: Weight) -> StoredTensor:
    return tensor if "float" in tensor.dtype else tensor.read()


def _body(
    graph: onnx.GraphProto, outer: set[str], outer_tensors: ChainMap[str, Weight], opset: int, path: Path
) -> _Body:
    tensors = outer_tensors.new_child({tensor.name: _tensor(tensor, tensor.name, path) for tensor in graph.initializer})
    known, steps, outputs = outer | tensors.keys(), [], tuple(value.name for value in graph.output)

    def require_known(names: Sequence[str]) -> None:
        if missing := set(names) - known:
            raise ModelFileError(f"{path} is damaged: the value '{min(missing)}' is used before anything computes it")

    for node in graph.node:
        require_known(node.input)
        steps.append(_step(node, known, tensors, opset, path))
        known.update(node.output)
    require_known(outputs)
    steps = onnx_quantized.expand_all(steps, tensors)
    steps = [
        step if step.operator == BRANCH else onnx_attributes.fit(step, _lowering(step.operator, opset), opset)
        for step in steps
    ]
    branches = [value for step in steps for value in step.keywords.values() if isinstance(value, _Body)]
    read = set(outputs).union(*(branch.reads for branch in branches))
    for step in reversed(steps):
        read.update(step.arguments if step.operator != "Reshape" or step.results[0] in read else ())
    steps = [step for step in steps if step.operator != "Reshape" or step.results[0] in read]
    stored = {name: _stored(tensor) for name, tensor in tensors.maps[0].items() if name in read}
    return _Body(stored, tuple(steps), outputs, opset, frozenset(read))


def _step(node: onnx.NodeProto, known: set[str], tensors: ChainMap[str, Weight], opset: int, path: Path) -> Step:
    keywords: dict[str, Any] = {}
    for attribute in node.attribute:
        if attribute.type == AttributeProto.TENSOR:
            keywords[attribute.name] = _stored(_tensor(attribute.t, "".join(node.output), path))
        elif attribute.type == AttributeProto.STRING:
            keywords[attribute.name] = attribute.s.decode(errors="replace")
        elif attribute.type == AttributeProto.GRAPH:
            keywords[attribute.name] = _body(attribute.g, known, tensors, opset, path)
        elif attribute.type in (AttributeProto.INT, AttributeProto.INTS, AttributeProto.FLOAT, AttributeProto.FLOATS):
            keywords[attribute.name] = helper.get_attribute_value(attribute)
        else:
            raise UnsupportedError(f"the attribute '{attribute.name}' of node '{_name(node)}' is not supported")
    arguments = list(node.input)
    while arguments and not arguments[-1]:
        arguments.pop()
    return Step(_operator(node), _name(node), tuple(arguments), keywords, tuple(node.output))


def _trace(t: Tracer, body: _Body, values: MutableMapping[str, Node | Step]) -> list[Node]:
    """An optional output that isn't computed, such as a norm's mean, has its step for a value."""
    values.update({name: stored_node(t, tensor) for name, tensor in body.stored.items()})

    def read(name: str) -> Node:
        if isinstance(value := values[name], Step):
            raise UnsupportedError(f"the output '{name}' of {value.operator} (node '{value.name}') is not supported")
        return value

    for step in body.steps:
        with t.at(step.operator, step.name):
            arguments = [read(name) if name else None for name in step.arguments]
            if step.operator == BRANCH:
                branch = step.keywords["then_branch" if t.integers(read(step.arguments[0]))[0] else "else_branch"]
                result = _trace(t, branch, ChainMap({}, values))
            else:
                keywords = {
                    key: stored_node(t, v) if isinstance(v, StoredTensor) else v for key, v in step.keywords.items()
                }
                result = call(_lowering(step.operator, body.opset), t, arguments, keywords)
            results = [result] if isinstance(result, Node) else result
            for index, name in enumerate(step.results):
                values[name] = (results[index] if index < len(results) else None) or step
    return [read(name) for name in body.outputs]
