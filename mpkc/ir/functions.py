"""The elementwise functions and the reductions, in NumPy and in CUDA. device/functions.cuh has those that C++ lacks."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np

from mpkc.support.arrays import Array


@dataclass(frozen=True)
class Function:
    numpy: Callable[..., Any]
    cuda: str
    kind: Literal["bool", "float"] | None = None  # None gives the result its arguments' kind.
    rounds: bool = False  # A rounding leaves integers as they are.

    @property
    def arity(self) -> int:
        return self.cuda.count("{}")


def _erf(x: Array) -> Array:
    return np.asarray(np.vectorize(math.erf, otypes=[np.float64])(x), np.result_type(x, np.float32))


def _power(base: Array, exponent: Array) -> Array:
    if np.result_type(base, exponent).kind == "f":
        return np.asarray(np.power(base, exponent))
    return np.asarray(np.power(base, np.abs(exponent)) * ((exponent >= 0) | (np.abs(base) == 1)))


def _through(dtype: Any, wide: Any) -> Callable[[Array], Array]:
    """Converts to a narrow type and back. On the way in, a value is first made as wide as the kernel has it."""
    return lambda x: np.asarray(x).astype(wide).astype(dtype).astype(np.asarray(x).dtype)


# These functions give a value the digits of a narrow type, by the name of that type.
ROUNDINGS = {"bfloat16": "round_bf16", "float16": "round_fp16"}
WRAPPINGS = {dtype: f"wrap_{dtype}" for dtype in ("int8", "uint8", "int16", "uint16", "int32", "uint32")}

_REAL = ["sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tan", "sinh", "cosh", "tanh"]
_INVERSES = ["sin", "cos", "tan", "sinh", "cosh", "tanh"]

FUNCTIONS = {
    "add": Function(np.add, "{} + {}"),
    "sub": Function(np.subtract, "{} - {}"),
    "mul": Function(np.multiply, "{} * {}"),
    "div": Function(np.divide, "{} / {}", "float"),
    "floor_div": Function(np.floor_divide, "floor_div({}, {})"),
    "trunc_div": Function(lambda a, b: (a - np.fmod(a, b)) // b, "trunc_div({}, {})"),
    "mod": Function(np.mod, "floor_mod({}, {})"),
    "fmod": Function(np.fmod, "trunc_mod({}, {})"),
    "pow": Function(_power, "power({}, {})"),
    "maximum": Function(np.maximum, "maximum({}, {})"),
    "minimum": Function(np.minimum, "minimum({}, {})"),
    "neg": Function(np.negative, "-({})"),
    "abs": Function(np.abs, "absolute({})"),
    "floor": Function(np.floor, "floorf({})", rounds=True),
    "ceil": Function(np.ceil, "ceilf({})", rounds=True),
    "trunc": Function(np.trunc, "truncf({})", rounds=True),
    "round": Function(np.rint, "rintf({})", rounds=True),
    "round_bf16": Function(_through(ml_dtypes.bfloat16, np.float32), "round_to<Bf16>({})"),
    "round_fp16": Function(_through(np.float16, np.float32), "round_to<Fp16>({})"),
    **{name: Function(_through(dtype, np.int64), f"int64_t({dtype}_t({{}}))") for dtype, name in WRAPPINGS.items()},
    "reciprocal": Function(lambda x: 1 / x, "1.0f / {}", "float"),
    **{name: Function(getattr(np, name), f"{name}f({{}})", "float") for name in _REAL},
    **{f"a{name}": Function(getattr(np, f"arc{name}"), f"a{name}f({{}})", "float") for name in _INVERSES},
    "erf": Function(_erf, "erff({})", "float"),
    "sigmoid": Function(lambda x: 1 / (1 + np.exp(-x)), "sigmoid({})", "float"),
    "less": Function(np.less, "{} < {}", "bool"),
    "less_equal": Function(np.less_equal, "{} <= {}", "bool"),
    "equal": Function(np.equal, "{} == {}", "bool"),
    "not": Function(np.logical_not, "!{}", "bool"),
    "and": Function(np.logical_and, "{} && {}", "bool"),
    "or": Function(np.logical_or, "{} || {}", "bool"),
    "where": Function(np.where, "{} ? {} : {}"),
}


@dataclass(frozen=True)
class Reduction:
    ufunc: np.ufunc
    start: float

    def over(self, x: Array, axes: tuple[int, ...]) -> Array:
        start: Any = self.start
        if x.dtype.kind != "f" and math.isinf(start):
            start = start > 0 if x.dtype.kind == "b" else np.iinfo(x.dtype).max if start > 0 else np.iinfo(x.dtype).min
        return np.asarray(self.ufunc.reduce(x, axes, keepdims=True, initial=start))


REDUCTIONS = {
    "sum": Reduction(np.add, 0),
    "prod": Reduction(np.multiply, 1),
    "max": Reduction(np.maximum, -math.inf),
    "min": Reduction(np.minimum, math.inf),
    "any": Reduction(np.maximum, -math.inf),
}
