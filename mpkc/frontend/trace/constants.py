"""Evaluates the nodes that depend on no data: shape arithmetic, masks and rotary angles."""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np

from mpkc.errors import UnsupportedError
from mpkc.frontend.trace.node import NUMPY_TYPES, REDUCTION_OPS, Depends, Node
from mpkc.ir.functions import FUNCTIONS, REDUCTIONS
from mpkc.ir.values import Weight
from mpkc.support.arrays import Array


class TooLargeError(UnsupportedError):
    """A constant would have more elements than its tracer allows."""


class Constants:
    """Evaluates nodes with NumPy on demand, and remembers their values. `Node` describes each `op` and its `detail`.

    A "positions" node is an input whose value the trace knows, such as the position ids or the padding mask.
    """

    def __init__(self, precise: bool = False) -> None:
        """Floats are float32, as they are in most graphs, or float64 with `precise`."""
        self.types = NUMPY_TYPES | ({"float": np.float64} if precise else {})
        self.known: dict[Node, Array] = {}
        self.given: dict[Hashable, Array] = {}  # This holds the value of each "positions" node, by name.
        self.read_weights: set[Weight] = set()  # These were folded into constants; see folded_weights.py.
        self.max_elements: float = math.inf  # No constant may grow beyond this size as it is evaluated.
        self._positional: list[Node] = []  # These known nodes depend on a "positions" node.

    def read_positions(self) -> set[str]:
        """Returns the names of the "positions" nodes that have been evaluated since the last `give`."""
        return {node.detail for node in self._positional if node.op == "positions"}

    def type_of(self, node: Node) -> Any:
        return np.float64 if node.is_float64 and node.kind == "float" else self.types[node.kind]

    def give(self, name: Hashable, value: Array) -> None:
        """Sets the value of a "positions" node, and forgets every value that depends on any such node."""
        self.given[name] = value
        while self._positional:
            del self.known[self._positional.pop()]

    def dense(self, node: Node) -> Array:
        return np.broadcast_to(self.compact(node), node.shape)

    def compact(self, node: Node) -> Array:
        """Returns the value with size 1 along the axes that only broadcast, so all heads share one copy of a mask."""
        if node.varies:
            raise ValueError("a size or a branch depends on the values of the model's input")
        missing = [node]
        while missing:
            last = missing[-1]
            if unknown := [value for value in last.inputs if value not in self.known]:
                missing += unknown
                continue
            if missing.pop() not in self.known:
                self.known[last] = self.evaluate(last, [self.known[value] for value in last.inputs])
                self._positional += [last] if last.depends is Depends.POSITIONS else []
        return self.known[node]

    def evaluate(self, node: Node, values: list[Array]) -> Array:
        """Evaluates one node, from the compact values of its inputs."""
        try:
            with np.errstate(all="ignore"):
                value = np.asarray(self._evaluate(node, values)).astype(self.type_of(node), copy=False)
        except IndexError as error:
            raise node.refuse(str(error)) from error
        return value.reshape((1,) * (node.rank - value.ndim) + value.shape)

    def _evaluate(self, node: Node, values: list[Array]) -> Any:
        if node.op in FUNCTIONS:
            if any(value.kind == "float" for value in (node, *node.inputs)):
                float_type = np.float64 if node.is_float64 else self.types["float"]
                values = [value.astype(float_type, copy=False) for value in values]
            self._require_small(node, np.broadcast(*values).size, values)
            return FUNCTIONS[node.op].numpy(*values)
        if node.op == "stored":
            self.read_weights.add(node.detail)
            return node.detail.read()
        if node.op == "positions":
            return self.given[node.detail]
        if node.op in ("cast", "broadcast"):
            return values[0]
        if node.op == "transpose":
            return values[0].transpose(node.detail)
        # The next two cases keep a value compact: a reshape that only adds or drops axes of size 1, and a slice along
        # an axis that only broadcasts.
        if node.op == "reshape" and _without_ones(node.shape) == _without_ones(node.inputs[0].shape):
            sizes = (size for size, full in zip(values[0].shape, node.inputs[0].shape, strict=True) if full != 1)
            return values[0].reshape([1 if full == 1 else next(sizes) for full in node.shape])
        if node.op == "slice" and values[0].shape[node.detail[0]] == 1 and node.size:
            return values[0]
        if node.is_float64:
            values = [value.astype(np.float64, copy=False) if value.dtype.kind == "f" else value for value in values]
        # A reduction has a small result, and yet visits every element of its input.
        visited = max(node.size, node.inputs[0].size) if node.op in REDUCTION_OPS else node.size
        self._require_small(node, visited, values)
        pairs = zip(values, node.inputs, strict=True)
        return _evaluate_dense(node, *(np.broadcast_to(value, operand.shape) for value, operand in pairs))

    def _require_small(self, node: Node, size: int, inputs: list[Array]) -> None:
        """Allows a size over the limit if an input is already as large, because the node then grows nothing."""
        if size > self.max_elements and all(size > value.size for value in inputs):
            raise TooLargeError(f"{node.origin} makes a constant of {size:,} elements")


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
        case "put":
            result = first.copy()
            result[(slice(None),) * node.detail + (rest[0],)] = rest[1]
            return result
        case "add_at":
            result = first.copy()
            np.add.at(result, (slice(None),) * node.detail + (rest[0],), rest[1])
            return result
        case "order":
            axis, descending = node.detail
            # Flipping before and after an ascending sort gives a descending one that keeps ties in their order.
            rising = np.argsort(np.flip(first, axis) if descending else first, axis, stable=True)
            return first.shape[axis] - 1 - np.flip(rising, axis) if descending else rising
        case "nonzero":
            return np.argwhere(first).T
        case "argmax":
            return first.argmax(node.detail[0], keepdims=True)
        case "mean":
            return first.sum(node.detail, keepdims=True) / (first.size // max(node.size, 1))
        case "matmul":
            return first @ rest[0]
        case "cumsum":
            return first.cumsum(node.detail)
        case "softmax":
            powers = np.exp(first - first.max(node.detail, keepdims=True, initial=-np.inf))
            return powers / powers.sum(node.detail, keepdims=True)
    return REDUCTIONS[node.op].over(first, node.detail)
