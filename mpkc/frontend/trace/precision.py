"""Decides what may be rounded to the kernel's 16-bit type. The types of the graph are a floor."""

from collections import Counter

import numpy as np

from mpkc.frontend.trace.dtypes import HALF_TYPES, numpy_type
from mpkc.frontend.trace.node import LAYOUT_OPS, Node, before_layout
from mpkc.frontend.trace.tracer import Tracer
from mpkc.frontend.trace.typed_steps import float_type_of
from mpkc.ir.functions import ROUNDINGS
from mpkc.ir.values import FLOAT_ELEMENTS, Weight

_GRAPH_TYPES = {element: dtype for dtype, element in FLOAT_ELEMENTS.items()}


class Precision:
    """Holds the rules for one trace, under the `--dtype` that was asked for, if any."""

    def __init__(self, t: Tracer, asked: str | None) -> None:
        self.t = t
        matmul_type = _main_matmul_type(t)
        self.dtype = asked or FLOAT_ELEMENTS[matmul_type if matmul_type in HALF_TYPES else _main_weight_type(t)]
        self.is_fp32 = self.dtype == "fp32"
        self._graph_type = _GRAPH_TYPES[self.dtype]
        # `--dtype` converts the model's main type. A matmul that a 16-bit model does in float32 is meant to stay so.
        self._tensor_core_types = set() if self.is_fp32 else {self._graph_type, matmul_type, "bool"}
        self._exact_weights: dict[Weight, bool] = {}

    def element(self, node: Node) -> str:
        """Returns the smallest element type that keeps all the precision which the graph gives this value."""
        is_16_bit = not self.is_fp32 and float_type_of(self.t, node) in (self._graph_type, "bool")
        return "model" if is_16_bit else "fp32"

    def holds(self, weight: Weight) -> bool:
        return not self.is_fp32 and weight.element == self.dtype

    def uses_tensor_cores(self, matmul: Node, has_rounded_input: bool = False) -> bool:
        """Tells whether the operands of the matmul may be rounded to the kernel's 16-bit type."""
        if self.is_fp32 or self.rounds_matmuls_of(self.t.matmul_types[matmul]):
            return not self.is_fp32
        # Tensor cores accumulate in float32, so operands that fit in 16 bits lose nothing.
        return (has_rounded_input or self._fits(matmul.inputs[0])) and self._fits(matmul.inputs[1])

    def _fits(self, operand: Node) -> bool:
        source = before_layout(operand)
        if self.rounds_matmuls_of(float_type_of(self.t, source)):
            return True
        # An exporter may have folded a widening cast into the weight.
        return source.op == "stored" and bool(source.detail.source) and self._round_trips(source.detail)

    def _round_trips(self, weight: Weight) -> bool:
        if weight not in self._exact_weights:
            values = weight.read()
            with np.errstate(over="ignore"):
                rounded = values.astype(numpy_type(self._graph_type))
            self._exact_weights[weight] = np.array_equal(rounded.astype(values.dtype), values)
        return self._exact_weights[weight]

    def rounds_matmuls_of(self, dtype: str) -> bool:
        return dtype in self._tensor_core_types

    def before_rounding(self, operand: Node) -> Node:
        """Drops a cast to the kernel's type from a value on its way to the tensor cores, which round it anyway."""
        if operand.op in LAYOUT_OPS:
            return self.t.with_inputs(operand, [self.before_rounding(operand.inputs[0])])
        return operand.inputs[0] if operand.op == ROUNDINGS.get(self._graph_type) else operand


def _main_matmul_type(t: Tracer) -> str:
    """Returns the 16-bit type in which the model multiplies most, or float32 if it multiplies in none."""
    work: Counter[str] = Counter()
    for matmul, dtype in t.matmul_types.items():
        if matmul.varies and dtype in HALF_TYPES:
            work[dtype] += matmul.size * matmul.inputs[0].shape[-1]
    return max(work, key=work.__getitem__, default="float32")


def _main_weight_type(t: Tracer) -> str:
    """A float32 graph may have its weights stored in 16 bits, and then that type holds them exactly."""
    sizes: Counter[str] = Counter()
    for node in t.nodes.values():
        if node.op == "stored" and not node.detail.derived:
            sizes[node.detail.dtype] += node.size
    return "float16" if max(sizes, key=sizes.__getitem__, default=None) == "float16" else "bfloat16"
