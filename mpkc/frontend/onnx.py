"""Imports an ONNX model."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import onnx
from onnx import AttributeProto, helper, inliner

from mpkc.errors import ModelFileError, UnsupportedError
from mpkc.frontend.node import Node, kind_of
from mpkc.frontend.onnx_file import read_model, source_of
from mpkc.frontend.onnx_ops import NEUTRAL_ATTRIBUTES, OPERATORS
from mpkc.frontend.program import InputSpec, Program, refuse_unknown
from mpkc.frontend.steps import Step, StoredTensor, call, stored_node
from mpkc.frontend.tracer import Tracer
from mpkc.ir.values import Weight

DOMAINS = ("", "ai.onnx")
LEAST_OPSET = 11


def import_onnx(path: Path) -> Program:
    model = read_model(path)
    if model.functions:
        model = inliner.inline_local_functions(model)
    graph = model.graph
    refuse_unknown(
        (node.op_type if node.domain in DOMAINS else f"{node.domain}.{node.op_type}", _name(node))
        for node in graph.node
        if node.domain not in DOMAINS or node.op_type not in OPERATORS
    )
    opset = max((entry.version for entry in model.opset_import if entry.domain in DOMAINS), default=0)
    if opset < LEAST_OPSET:
        raise UnsupportedError(f"{path} has opset {opset}; export it with opset {LEAST_OPSET} or later")
    stored = {tensor.name: _stored(tensor, tensor.name, path) for tensor in graph.initializer}
    inputs = tuple(_spec(value) for value in graph.input if value.name not in stored)
    steps = [_step(node, opset, path) for node in graph.node]
    outputs = tuple(value.name for value in graph.output)

    known = {"", *stored, *(spec.name for spec in inputs)}
    for reads, writes in [*((step.arguments, step.results) for step in steps), (outputs, ())]:
        if missing := set(reads) - known:
            raise ModelFileError(f"{path} is damaged: the value '{min(missing)}' is used before anything computes it")
        known.update(writes)
    return Program(inputs, outputs, partial(_trace, stored, inputs, steps, outputs))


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
    kind = kind_of(_dtype(tensor.elem_type, value.name))
    if not tensor.HasField("shape"):
        raise UnsupportedError(f"the input '{value.name}' has no shape")
    dims = enumerate(tensor.shape.dim)
    return InputSpec(
        value.name,
        kind,
        tuple(dim.dim_value if dim.dim_value > 0 else dim.dim_param or f"{value.name}.{i}" for i, dim in dims),
    )


def _stored(tensor: onnx.TensorProto, name: str, path: Path) -> StoredTensor:
    dtype, source = _dtype(tensor.data_type, name), source_of(tensor, path)
    return Weight(name, tuple(tensor.dims), dtype.name, source) if kind_of(dtype) == "float" else source()


def _step(node: onnx.NodeProto, opset: int, path: Path) -> Step:
    keywords: dict[str, Any] = {}
    for attribute in node.attribute:
        if attribute.type == AttributeProto.TENSOR:
            keywords[attribute.name] = _stored(attribute.t, "".join(node.output), path)
        elif attribute.type == AttributeProto.STRING:
            keywords[attribute.name] = attribute.s.decode(errors="replace")
        elif attribute.type in (AttributeProto.INT, AttributeProto.INTS, AttributeProto.FLOAT, AttributeProto.FLOATS):
            if attribute.i or (node.op_type, attribute.name) not in NEUTRAL_ATTRIBUTES:
                keywords[attribute.name] = helper.get_attribute_value(attribute)
        else:
            raise UnsupportedError(f"the attribute '{attribute.name}' of node '{_name(node)}' is not supported")
    keywords |= {"Softmax": {"opset": opset}, "Split": {"num_outputs": len(node.output)}}.get(node.op_type, {})
    arguments = list(node.input)
    while arguments and not arguments[-1]:
        arguments.pop()
    return Step(node.op_type, _name(node), tuple(arguments), keywords, tuple(node.output))


def _trace(
    stored: dict[str, StoredTensor],
    specs: Sequence[InputSpec],
    steps: Sequence[Step],
    outputs: Sequence[str],
    t: Tracer,
    inputs: Sequence[Node],
) -> list[Node]:
    values = {name: stored_node(t, tensor) for name, tensor in stored.items()}
    values |= {spec.name: node for spec, node in zip(specs, inputs, strict=True)}
    # An optional output that isn't computed, such as a norm's mean, is refused only if it is used.
    writers = {name: step for step in steps for name in step.results}

    def read(name: str) -> Node:
        if name not in values:
            step = writers[name]
            raise UnsupportedError(f"the output '{name}' of {step.operator} (node '{step.name}') is not supported")
        return values[name]

    for step in steps:
        with t.at(step.operator, step.name):
            arguments = [read(name) if name else None for name in step.arguments]
            keywords = {
                key: stored_node(t, v) if isinstance(v, StoredTensor) else v for key, v in step.keywords.items()
            }
            result = call(OPERATORS[step.operator], t, arguments, keywords)
            values.update(zip(step.results, [result] if isinstance(result, Node) else result, strict=False))
    return [read(name) for name in outputs]
