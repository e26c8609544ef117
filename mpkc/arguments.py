"""Checks and converts what callers pass, for `_runtime`."""

import numbers
import operator
import os
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from mpkc.errors import InputError

PathLike: TypeAlias = str | os.PathLike[str]

_CUDA, _LEGACY_DEFAULT_STREAM = 2, 1  # DLPack's numbers


def as_tensor(name: str, value: Any, stream: int = 0, *, written: bool = False) -> object:
    """A NumPy array or a DLPack capsule, as `_runtime` takes them. Only what it can't read in place is copied."""
    if not isinstance(value, np.ndarray) and hasattr(value, "__dlpack__"):
        value = value.detach() if getattr(value, "requires_grad", False) else value
        value = value.contiguous() if hasattr(value, "contiguous") and not written else value
        on_gpu = value.__dlpack_device__()[0] == _CUDA
        return value.__dlpack__(stream=stream or _LEGACY_DEFAULT_STREAM) if on_gpu else value.__dlpack__()
    if written:
        if not isinstance(value, np.ndarray) or not value.flags.carray or not value.dtype.isnative:
            raise InputError(f"the output '{name}' must be a writable, contiguous array")
        return value
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InputError(f"'{name}' is not a tensor: {error}") from error
    if array.dtype.kind in "iu" and array.dtype not in (np.int32, np.int64):
        if int(array.max(initial=0)) >= 2**63:
            raise InputError(f"'{name}' holds {array.max()}, which is too large for int64")
        return array.astype(np.int64, order="C")
    native = array.dtype.newbyteorder("=") if not array.dtype.isnative else array.dtype
    return np.require(array, np.float32 if native == np.float64 else native, ["C", "A"])


def as_integer(what: str, value: Any, bits: int = 32) -> int:
    """Those of 64 bits may be signed or not."""
    try:
        if not isinstance(value, bool) and -(2 ** (bits - 1)) <= operator.index(value) < 2 ** (bits - (bits < 64)):
            return operator.index(value)
    except TypeError:
        pass
    raise InputError(f"{what} must be a whole number of {bits} bits, not {value!r}")


def nth_seed(first: Any, index: int) -> int:
    return (as_integer("the seed", first, 64) + index) % 2**64


def as_number(what: str, value: Any) -> float:
    """One that float32 holds. It is not rounded to zero, which has a meaning of its own."""
    limits = np.finfo(np.float32)
    most: Any = float(limits.max)
    if not isinstance(value, numbers.Real) or isinstance(value, bool) or not -most <= value <= most:
        raise InputError(f"{what} must be a finite number, not {value!r}")
    return float(value and np.copysign(max(abs(float(value)), float(limits.tiny)), float(value)))


def as_tokens(values: Iterable[int]) -> list[int]:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise InputError(f"tokens must come as a list of numbers, not as {type(values).__name__}")
    values = values.tolist() if hasattr(values, "tolist") else list(values)
    if not isinstance(values, list):
        raise InputError("tokens must come as a list of numbers, not as one number")
    if set(map(type, values)) == {int} and -(2**31) <= min(values) <= max(values) < 2**31:
        return values
    return [as_integer("a token", value) for value in values]


def require_range(what: str, value: int, least: int, most: int) -> None:
    if not isinstance(value, int) or not least <= value <= most:
        raise InputError(f"{what} must be a whole number from {least} to {most}, not {value}")
