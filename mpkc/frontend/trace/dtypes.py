"""Handles the number types that a model's graph declares, by their NumPy names."""

from collections.abc import Iterable
from functools import cache, reduce

import ml_dtypes
import numpy as np

from mpkc.frontend.trace.node import KINDS, Kind, kind_of

HALF_TYPES = ("bfloat16", "float16")


def numpy_type(dtype: str) -> np.dtype[np.generic]:
    return np.dtype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)


@cache
def kind_of_type(dtype: str) -> Kind:
    return kind_of(numpy_type(dtype))


@cache
def holds(wide: str, narrow: str) -> bool:
    """Tells whether every value of the type `narrow` is a value of the type `wide` too."""
    if wide == narrow or narrow == "bool":
        return True
    if kind_of_type(wide) == "float" and kind_of_type(narrow) == "int":
        return bool(np.iinfo(narrow).bits <= ml_dtypes.finfo(numpy_type(wide)).nmant + 1)
    return wide not in HALF_TYPES and bool(np.can_cast(numpy_type(narrow), numpy_type(wide)))


@cache
def common_type(first: str, second: str) -> str:
    """Returns the type that PyTorch gives to the result of an operation on tensors of these two."""
    low, high = sorted((first, second), key=lambda dtype: KINDS.index(kind_of_type(dtype)))
    if kind_of_type(low) != kind_of_type(high) or holds(high, low):
        return high
    if holds(low, high):
        return low
    return "float32" if kind_of_type(high) == "float" else np.promote_types(low, high).name


def promoted_type(*groups: Iterable[str]) -> str:
    """Applies PyTorch's type promotion to operands in groups: tensors, tensors of rank 0, and Python numbers.

    A later group decides only if it is of a higher kind, so a bfloat16 tensor and a Python float give bfloat16.
    """
    types = [reduce(common_type, members) for members in map(list, groups) if members]
    return max(types, key=lambda dtype: KINDS.index(kind_of_type(dtype)))
