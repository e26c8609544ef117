"""Brings a model of an old opset up to the one that the lowerings are written for."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
from onnx import version_converter

from mpkc.errors import UnsupportedError, first_line
from mpkc.frontend.onnx.file import all_nodes
from mpkc.frontend.trace.node import Node
from mpkc.frontend.trace.tracer import Tracer, axis_of

STANDARD_DOMAINS = ("", "ai.onnx")
MIN_OPSET = 11
NUMPY_BROADCASTING_OPSET = 7

# onnx's converter changes what these operators compute, or needs fixed sizes for them: it rounds the coordinates of a
# resize in another way, and aligns an operand with the wrong axis. So they are hidden from it in a domain that it
# doesn't know, and are lowered as their opset defines them.
_RESIZES = {"Resize", "Upsample"}
_BROADCASTS = {"Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Less", "Greater", "Gemm", "PRelu"}
_HIDDEN_DOMAIN = "mpkc.unconverted"


def opset_of(model: onnx.ModelProto) -> int:
    return max((entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS), default=0)


def upgrade(model: onnx.ModelProto, path: Path) -> onnx.ModelProto:
    """Converts the model, which it may also change. The converter passes on references to weights unread."""
    opset = opset_of(model)
    if opset >= MIN_OPSET:
        return model
    for node in all_nodes(model.graph):
        if node.domain in STANDARD_DOMAINS:
            node.domain = _HIDDEN_DOMAIN if node.op_type in _RESIZES | _BROADCASTS else ""
    model.opset_import.add(domain=_HIDDEN_DOMAIN, version=1)
    try:
        model = version_converter.convert_version(model, MIN_OPSET)
    except Exception as error:  # The converter's exceptions have no common base.
        cause = first_line(error).rpartition("failed: ")[2]
        raise UnsupportedError(
            f"{path} has opset {opset}, and onnx can't convert it to opset {MIN_OPSET}: {cause}; "
            f"export it with opset {MIN_OPSET} or later"
        ) from error
    for node in all_nodes(model.graph):
        if node.domain == _HIDDEN_DOMAIN:
            node.domain = ""
    return model


def lowering_at(opset: int, operator: str, lowering: Callable[..., Any]) -> Callable[..., Any]:
    """Adapts a lowering to the opsets in which the second operand is aligned with an `axis` of the first."""
    if opset >= NUMPY_BROADCASTING_OPSET or operator not in _BROADCASTS:
        return lowering

    def gemm(t: Tracer, *inputs: Node, broadcast: int = 0, **attributes: Any) -> Any:
        return lowering(t, *inputs, **attributes)

    def elementwise(
        t: Tracer, a: Node, b: Node, *, broadcast: int = 0, axis: int | None = None, consumed_inputs: Any = None
    ) -> Any:
        if operator == "PRelu" and b.rank == 1 and a.rank > 1:  # It has a slope for each channel.
            broadcast, axis = 1, 1
        if broadcast and axis is not None:
            b = t.reshape(b, b.shape + (1,) * (a.rank - axis_of(axis, a.rank) - b.rank))
        return lowering(t, a, b)

    return gemm if operator == "Gemm" else elementwise
