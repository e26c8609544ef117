"""Expands the block-quantized weights of ONNX Runtime's operators. Each is read only when it is needed."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from mpkc.errors import UnsupportedError
from mpkc.frontend.steps import Step
from mpkc.ir.values import Array, Weight

MATMUL, GATHER = "com.microsoft.MatMulNBits", "com.microsoft.GatherBlockQuantized"


def expand(
    step: Step, tensors: Mapping[str, Weight], readers: Mapping[str, Callable[[], Array]]
) -> tuple[Step, Weight]:
    """The step that takes the expanded weight [outputs, inputs] in place of its parts, and that weight."""
    names, attributes = [*step.arguments, *[""] * 6], dict(step.keywords)
    x, packed = names[:2] if step.operator == MATMUL else names[1::-1]
    scales, zeros, groups, bias = names[2:6]
    bits, block = attributes.pop("bits", 4), attributes.pop("block_size", 128)

    def require(holds: object, reason: str) -> None:
        if not holds:
            raise UnsupportedError(
                f"{step.operator} (node '{step.name}') is not supported here: {reason}; export without quantization"
            )

    require(all(name in tensors for name in (packed, scales, zeros) if name), "its weights must be stored")
    require(bits in (2, 4, 8) and tensors[packed].dtype == "uint8", "its weights must be 2, 4 or 8 bits in bytes")
    rows = attributes.pop("N", tensors[packed].shape[0])
    columns = attributes.pop("K", math.prod(tensors[packed].shape[1:]) * 8 // bits)
    usual = {"gather_axis": 0, "quantize_axis": 1, "weight_prepacked": 0}
    odd = [name for name, value in attributes.items() if name != "accuracy_level" and usual.get(name) != value]
    require(not odd and not groups, f"its '{(odd or ['g_idx'])[0]}' is unusual")
    blocks = -(-columns // block)
    sizes = [math.prod(tensors[name].shape) for name in (packed, scales)]
    require(sizes[0] * 8 >= rows * columns * bits and sizes[1] == rows * blocks, "its weights don't fit its sizes")

    def unpacked(name: str, count: int) -> Array:
        stored = readers[name]().reshape(rows, -1)
        if stored.dtype == np.uint8:
            stored = (stored[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1).reshape(rows, -1)
        return np.asarray(stored[:, :count], np.float32)

    def read() -> Array:
        values, owner = unpacked(packed, columns), np.arange(columns) // block
        values -= unpacked(zeros, blocks)[:, owner] if zeros else 1 << bits - 1
        values *= unpacked(scales, blocks)[:, owner]
        return values

    weight = Weight(f"{packed}.expanded", (rows, columns), tensors[scales].dtype, read)
    return replace(step, arguments=(x, weight.name, *filter(None, [bias])), keywords={}), weight
