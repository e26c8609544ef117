"""Checks and converts what callers pass. Each failure is an InputError that names the argument."""

import errno
import functools
import inspect
import numbers
import operator
import os
import reprlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any, ParamSpec, TypeAlias, TypeVar

import ml_dtypes
import numpy as np

from mpkc.errors import InputError, first_line

PathLike: TypeAlias = str | os.PathLike[str]
Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_CUDA, _LEGACY_DEFAULT_STREAM = 2, 1  # DLPack defines these numbers.


def public(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Makes a missing, surplus or unknown argument an InputError, where Python would raise a TypeError."""

    @functools.wraps(function)
    def checked(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        try:
            return function(*arguments, **keywords)
        except TypeError as error:
            # The call itself has failed only if the function's frame never began.
            if error.__traceback__ and error.__traceback__.tb_next:
                raise
            names = [name for name in inspect.signature(function).parameters if name != "self"]
            raise InputError(f"{error}; it takes {', '.join(names) or 'no arguments'}") from None

    return checked


def wrong(name: str, expected: str, value: Any) -> InputError:
    try:
        shown = reprlib.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        shown = "so large a number"
    return InputError(f"{name} must be {expected}, not {shown}")


def as_flag(name: str, value: Any) -> bool:
    if not isinstance(value, numbers.Integral | np.bool_) or value not in (0, 1):
        raise wrong(name, "True or False", value)
    return bool(value)


def as_text(name: str, value: Any) -> str:
    """The result can be passed to C: it is valid UTF-8, and holds no NUL."""
    with suppress(UnicodeError):
        if isinstance(value, str) and b"\0" not in value.encode():
            return value
    raise wrong(name, "a string", value)


def as_path(name: str, value: Any) -> Path:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text:
        raise wrong(name, "a path", value)
    try:
        os.stat(as_text(name, text))
    except OSError as error:  # The caller knows better what any other failure means.
        if error.errno == errno.ENAMETOOLONG:
            raise wrong(name, "a shorter path", text) from None
    return Path(text)


def require_choice(name: str, value: Any, choices: Iterable[str]) -> None:
    """None stands for the default, and always passes."""
    *others, last = choices
    if value is not None and not (isinstance(value, str) and value in (*others, last)):
        raise wrong(name, f"{', '.join(others)} or {last}", value)


def as_named(name: str, value: Any) -> dict[str, Any]:
    """None stands for an empty mapping."""
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise wrong(name, "a dict with names as its keys", value)
    return {as_text(f"a key of {name}", key): item for key, item in value.items()}


def as_iterator(name: str, value: Iterable[Any], items: str) -> Iterator[Any]:
    with suppress(TypeError):
        if not isinstance(value, str | bytes | bytearray | Mapping):
            return iter(value)
    raise wrong(name, f"a list of {items}", value)


def _whole_number(value: Any) -> int | None:
    try:
        return None if isinstance(value, bool) else operator.index(value)
    except (TypeError, RuntimeError):  # PyTorch raises the latter for a tensor without data.
        return None


def as_integer(name: str, value: Any, bits: int = 32) -> int:
    """An integer of 64 bits may be signed or not."""
    number = _whole_number(value)
    if number is None or not -(2 ** (bits - 1)) <= number < 2 ** (bits - (bits < 64)):
        raise wrong(name, f"a whole number of {bits} bits", value)
    return number


def require_range(name: str, value: Any, minimum: int, maximum: int) -> int:
    """Returns the value as a Python int, since it may be one of NumPy's."""
    number = _whole_number(value)
    if number is None or not minimum <= number <= maximum:
        raise wrong(name, f"a whole number from {minimum} to {maximum}", value)
    return number


def as_stream(value: Any) -> int:
    number = _whole_number(value)
    if number is None or not 0 <= number < 2**64:
        raise wrong("stream", "the address of a CUDA stream, such as torch.cuda.Stream.cuda_stream", value)
    return number


def nth_seed(first: Any, index: int) -> int:
    return (as_integer("the seed", first, 64) + index) % 2**64


def as_number(name: str, value: Any) -> float:
    """The result fits float32. It is not rounded to zero, which has a meaning of its own."""
    limits = np.finfo(np.float32)
    maximum: Any = float(limits.max)
    if not isinstance(value, numbers.Real) or isinstance(value, bool) or not -maximum <= value <= maximum:
        raise wrong(name, "a finite number", value)
    return float(value and np.copysign(max(abs(float(value)), float(limits.tiny)), float(value)))


def as_tokens(values: Any, name: str = "tokens") -> list[int]:
    if isinstance(values, Set):
        raise wrong(name, "a list of numbers, which has an order", values)
    try:
        listed = values.tolist() if hasattr(values, "tolist") else values
    except Exception as error:  # Each tensor library has errors of its own.
        raise InputError(f"{name} can't be read: {first_line(error)}") from error
    tokens = list(as_iterator(name, listed, "numbers"))
    if set(map(type, tokens)) == {int} and -(2**31) <= min(tokens) <= max(tokens) < 2**31:
        return tokens
    return [as_integer(f"each of the {name}", token) for token in tokens]


def as_tensor(name: str, value: Any, stream: int = 0, *, written: bool = False) -> object:
    """Gives a NumPy array or a DLPack capsule, as `_runtime` takes. Only what it can't read in place is copied."""
    if not isinstance(value, np.ndarray) and hasattr(value, "__dlpack__"):
        try:
            return _as_capsule(value, stream, written)
        except Exception as error:  # Each tensor library has errors of its own.
            raise InputError(f"'{name}' can't be passed through DLPack: {first_line(error)}") from error
    if written:
        if not isinstance(value, np.ndarray) or not value.flags.carray or not value.dtype.isnative:
            raise InputError(f"the output '{name}' must be a writable, contiguous array")
        return value
    array = as_array(name, value)
    if array.dtype.kind in "iu" and array.dtype not in (np.int32, np.int64):
        if int(array.max(initial=0)) >= 2**63:
            raise InputError(f"'{name}' holds {array.max()}, which is too large for int64")
        return array.astype(np.int64, order="C")
    native = array.dtype.newbyteorder("=") if not array.dtype.isnative else array.dtype
    return np.require(array, np.float32 if native == np.float64 else native, ["C", "A"])


def as_array(name: str, value: Any) -> np.ndarray:
    """Gives the values in host memory."""
    try:
        if _is_torch_tensor(value):
            value = (value.float() if value.dtype == sys.modules["torch"].bfloat16 else value).numpy(force=True)
        array = np.asarray(value)
    except Exception as error:  # An object's __array__ may raise anything.
        raise InputError(f"'{name}' is not a tensor: {first_line(error)}") from error
    if array.dtype.kind not in "biuf" and array.dtype != ml_dtypes.bfloat16:
        raise wrong(f"'{name}'", "a tensor of real numbers", value)
    return array


def shape_of_example(name: str, value: Any) -> tuple[int, ...]:
    """An example needs no values, so it may be on PyTorch's meta device."""
    try:
        return tuple(map(operator.index, value.shape))
    except (AttributeError, TypeError, RuntimeError):
        return as_array(name, value).shape


def _is_torch_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _as_capsule(tensor: Any, stream: int, written: bool) -> object:
    device_type, device = tensor.__dlpack_device__()
    tensor = tensor.detach() if getattr(tensor, "requires_grad", False) else tensor
    tensor = tensor.contiguous() if hasattr(tensor, "contiguous") and not written else tensor
    device_scope: AbstractContextManager[object] = nullcontext()
    if _is_torch_tensor(tensor):
        # PyTorch negates some views lazily, and DLPack would lose the sign.
        if written and tensor.is_neg():
            raise BufferError("it is a negated view")
        tensor = tensor.resolve_neg()
        if device_type == _CUDA:
            # PyTorch exports only from its current GPU, and makes `stream` wait for that GPU's current stream.
            device_scope = sys.modules["torch"].cuda.device(device)
    with device_scope:
        keywords = {"stream": stream or _LEGACY_DEFAULT_STREAM} if device_type == _CUDA else {}
        capsule = tensor.__dlpack__(**keywords)
    if '"dltensor"' not in repr(capsule):
        raise BufferError("its __dlpack__ gives no capsule")
    return capsule
