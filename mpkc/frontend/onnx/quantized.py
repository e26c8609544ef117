"""Dequantizes the block-quantized weights of ONNX Runtime's operators. Each is read only when it is needed."""

import math
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import replace

import numpy as np

from mpkc.errors import UnsupportedError
from mpkc.frontend.trace.steps import Step
from mpkc.ir.values import Weight
from mpkc.support.arrays import Array

MATMUL, GATHER = "com.microsoft.MatMulNBits", "com.microsoft.GatherBlockQuantized"


def expand_all(steps: Sequence[Step], tensors: MutableMapping[str, Weight]) -> list[Step]:
    """Adds the dequantized weights to `tensors`."""
    # A tied embedding reads the LM head's bytes in another shape.
    reshaped = {step.results[0]: step.arguments[0] for step in steps if step.operator == "Reshape"}
    expanded = []
    for step in steps:
        if step.operator in (MATMUL, GATHER):
            place = int(step.operator == MATMUL)
            arguments = (reshaped.get(name, name) if i == place else name for i, name in enumerate(step.arguments))
            step, weight = _expand(replace(step, arguments=tuple(arguments)), tensors)
            tensors[weight.name] = weight
        expanded.append(step)
    return expanded


def _expand(step: Step, tensors: Mapping[str, Weight]) -> tuple[Step, Weight]:
    """Returns the step that takes the dequantized weight [N, K] in place of its parts, and that weight."""
    names, attributes = [*step.arguments, *[""] * 6], dict(step.keywords)
    x, packed = names[:2] if step.operator == MATMUL else names[1::-1]
    scales, zeros, groups, bias = names[2:6]
    bits, block = attributes.pop("bits", 4), attributes.pop("block_size", 128)

    def require(holds: object, reason: str) -> None:
        if not holds:
            raise UnsupportedError(f"{step.origin} is not supported here: {reason}; export without quantization")

    require(all(name in tensors for name in (packed, scales, zeros) if name), "its weights must be stored")
    require(bits in (2, 4, 8) and tensors[packed].dtype == "uint8", "its weights must be 2, 4 or 8 bits in bytes")
    require(step.operator == MATMUL or len(tensors[scales].shape) == 2, "its table must be a matrix")
    rows = attributes.pop("N") if "N" in attributes else tensors[scales].shape[0]
    require(rows > 0 and block > 0, "its sizes must be positive")
    columns = attributes.pop("K", math.prod(tensors[packed].shape) // rows * 8 // bits)
    attributes.pop("accuracy_level", None)  # It allows a coarser product, and doesn't demand one.
    implemented = {"gather_axis": (0, -2), "quantize_axis": (1, -1), "weight_prepacked": (0,)}
    for name, value in attributes.items():
        require(value in implemented.get(name, ()), f"its attribute '{name}' is {value!r}")
    require(not groups, "its input 'g_idx' reorders its blocks")
    blocks = -(-columns // block)
    sizes = [math.prod(tensors[name].shape) for name in (packed, scales)]
    require(sizes[0] * 8 >= rows * columns * bits and sizes[1] == rows * blocks, "its weights don't fit its sizes")

    def unpacked(name: str, count: int) -> Array:
        stored = tensors[name].read().reshape(rows, -1)
        if stored.dtype == np.uint8:
            stored = (stored[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1).reshape(rows, -1)
        return np.asarray(stored[:, :count], np.float32)

    def read() -> Array:
        values, owner = unpacked(packed, columns), np.arange(columns) // block
        values -= unpacked(zeros, blocks)[:, owner] if zeros else 1 << bits - 1
        values *= unpacked(scales, blocks)[:, owner]
        return values

    weight = Weight(
        "*".join(filter(None, [packed, scales, zeros, str(columns)])), (rows, columns), tensors[scales].dtype, read
    )
    return replace(step, arguments=(x, weight.name, *filter(None, [bias])), keywords={}), weight
