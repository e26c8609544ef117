"""The primitives that every importer lowers to, at concrete sizes."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Literal, TypeAlias

import numpy as np

from mpkc.errors import UnsupportedError

Shape: TypeAlias = tuple[int, ...]
Kind: TypeAlias = Literal["bool", "int", "float"]
KINDS: tuple[Kind, ...] = ("bool", "int", "float")  # a mix of them promotes to the later
NUMPY_TYPES: dict[Kind, Any] = {"bool": np.bool_, "int": np.int64, "float": np.float32}


class Depends(IntEnum):
    NOTHING = 0
    POSITIONS = 1  # and the padding mask: a trace knows both
    DATA = 2


@dataclass(frozen=True, eq=False)
class Node:
    """`op` is an elementwise function, or one of these, with its `detail`:

    input: its name          stored: a Weight           literal: none; the tracer has its value
    reshape, broadcast, cast, matmul: none               transpose: the order of the axes
    slice: (axis, range)     concat, take, cumsum, softmax: the axis
    index: none; each later input indexes a leading axis   mean, sum, any, max: the axes, which stay with size 1
    """

    op: str
    inputs: tuple["Node", ...] = field(repr=False)
    detail: Any
    shape: Shape
    kind: Kind
    depends: Depends
    index: int  # its inputs have lower ones
    origin: str  # the operator and node of the model that it came from

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def varies(self) -> bool:
        return self.depends is Depends.DATA

    @property
    def structure(self) -> Hashable:
        return self.op, self.detail, self.shape

    def refuse(self, reason: str) -> UnsupportedError:
        return UnsupportedError(f"{self.origin} is not supported here: {reason}")


def kind_of(dtype: np.dtype[Any]) -> Kind:
    if dtype.kind in "biu":
        return "bool" if dtype.kind == "b" else "int"
    if dtype.name in ("float16", "bfloat16", "float32", "float64"):
        return "float"
    raise UnsupportedError(f"tensors of {dtype.name} are not supported")
