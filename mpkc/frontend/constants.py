"""Evaluates the nodes that depend on no data: shape arithmetic, masks and rotary angles."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mpkc.frontend.node import NUMPY_TYPES, Node
from mpkc.ir.formula import FUNCTIONS
from mpkc.ir.values import Array

ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: function.numpy for name, function in FUNCTIONS.items()},
    "floor": np.floor,
    "floor_div": np.floor_divide,
    "trunc_div": lambda a, b: (a - np.fmod(a, b)) // b,
    "mod": np.mod,
}
REDUCTIONS: dict[str, Callable[..., Any]] = {"mean": np.mean, "sum": np.sum, "any": np.any, "max": np.max}


class Constants:
    def __init__(self) -> None:
        self.known: dict[Node, Array] = {}

    def dense(self, node: Node) -> Array:
        return np.broadcast_to(self.compact(node), node.shape)

    def compact(self, node: Node) -> Array:
        """The value, with size 1 along the axes that only broadcast. A mask for all heads then costs one."""
        if node.varies:
            raise ValueError("a size or an index depends on the model's input")
        missing = [node]
        while missing:
            last = missing[-1]
            if unknown := [value for value in last.inputs if value not in self.known]:
                missing += unknown
                continue
            if missing.pop() not in self.known:
                try:
                    with np.errstate(all="ignore"):
                        value = np.asarray(self._evaluate(last)).astype(NUMPY_TYPES[last.kind], copy=False)
                except IndexError as error:
                    raise last.refuse(str(error)) from error
                self.known[last] = value.reshape((1,) * (last.rank - value.ndim) + value.shape)
        return self.known[node]

    def _evaluate(self, node: Node) -> Any:
        values = [self.known[value] for value in node.inputs]
        if node.op in ELEMENTWISE:
            return ELEMENTWISE[node.op](*values)
        if node.op == "stored":
            return node.detail.read()
        if node.op in ("cast", "broadcast"):
            return values[0]
        if node.op == "transpose":
            return values[0].transpose(node.detail)
        if node.op == "reshape" and _without_ones(node.shape) == _without_ones(node.inputs[0].shape):
            sizes = (own for own, full in zip(values[0].shape, node.inputs[0].shape, strict=True) if full != 1)
            return values[0].reshape([1 if full == 1 else next(sizes) for full in node.shape])
        if node.op == "slice" and values[0].shape[node.detail[0]] == 1 and node.size:
            return values[0]
        return _evaluate_dense(node, *(self.dense(value) for value in node.inputs))


def _without_ones(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _evaluate_dense(node: Node, first: Array, *rest: Array) -> Any:
    match node.op:
        case "reshape":
            return first.reshape(node.shape)
        case "slice":
            axis, picked = node.detail
            return first.take(np.arange(picked.start, picked.stop, picked.step), axis)
        case "concat":
            return np.concatenate([first, *rest], node.detail)
        case "take":
            return first.take(rest[0], node.detail)
        case "index":
            return first[rest]
        case "matmul":
            return first @ rest[0]
        case "cumsum":
            return first.cumsum(node.detail)
        case "softmax":
            powers = np.exp(first - first.max(node.detail, keepdims=True))
            return powers / powers.sum(node.detail, keepdims=True)
    return REDUCTIONS[node.op](first, node.detail, keepdims=True)
