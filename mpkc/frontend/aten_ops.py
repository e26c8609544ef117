"""ATen operators in primitives, by their name without the overload. Parameters are named as in PyTorch's schemas."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mpkc.frontend import composites
from mpkc.frontend.node import Kind, Node
from mpkc.frontend.tracer import Tracer, Value, axis_of

Lowering = Callable[..., Any]

# They say where a tensor lives, not what it holds.
PLACEMENT_KEYWORDS = {"layout", "device", "pin_memory", "memory_format", "non_blocking", "copy"}


class Dtype(str):
    """A torch.dtype's name, such as "float32"."""

    @property
    def kind(self) -> Kind:
        if self in ("float16", "bfloat16", "float32", "float64"):
            return "float"
        if self in ("bool", "int32", "int64"):
            return "bool" if self == "bool" else "int"
        raise ValueError(f"tensors of {self} are not supported")


def _as(t: Tracer, x: Node, dtype: Dtype | None) -> Node:
    return t.cast(x, dtype.kind) if dtype else x


def _function(name: str) -> Lowering:
    return lambda t, *inputs: t.apply(name, *inputs)


def _scaled(name: str) -> Lowering:
    return lambda t, a, b, alpha=1: t.apply(name, a, b if alpha == 1 else t.apply("mul", b, alpha))


def _bitwise(name: str) -> Lowering:
    def lower(t: Tracer, *inputs: Value) -> Node:
        if any(t.node_of(value).kind != "bool" for value in inputs):
            raise ValueError("its operands must be booleans")
        return t.apply(name, *inputs)

    return lower


def _reduction(name: str) -> Lowering:
    def lower(t: Tracer, x: Node, dim: Any = None, keepdim: bool = False, dtype: Dtype | None = None) -> Node:
        return t.reduce(name, _as(t, x, dtype), [dim] if isinstance(dim, int) else dim or [], keepdim)

    return lower


def _div(t: Tracer, a: Value, b: Value, rounding_mode: str | None = None) -> Node:
    return t.apply(f"{rounding_mode}_div" if rounding_mode else "div", a, b)


def _to(t: Tracer, x: Node, *rest: Any, dtype: Dtype | None = None) -> Node:
    for value in rest:
        x = t.cast(x, value.kind) if isinstance(value, Dtype | Node) else x
    return _as(t, x, dtype)


def _full(t: Tracer, size: Sequence[int], value: float, dtype: Dtype | None = None, like: Node | None = None) -> Node:
    scalar = t.cast(t.literal(value), like.kind) if like and not dtype else _as(t, t.literal(value), dtype)
    return t.broadcast(scalar, size)


def _expand(t: Tracer, x: Node, size: Sequence[int], implicit: bool = False) -> Node:
    return t.broadcast(x, [1 if n == -1 else n for n in size])


def _flatten(t: Tracer, x: Node, start_dim: int = 0, end_dim: int = -1) -> Node:
    return t.reshape(x, (*x.shape[:start_dim], -1, *x.shape[axis_of(end_dim, x.rank) + 1 :]))


def _repeat_interleave(t: Tracer, x: Node, repeats: int, dim: int, output_size: int | None = None) -> Node:
    return composites.repeat_each(t, x, operator.index(repeats), dim)


def _index(t: Tracer, x: Node, indices: Sequence[Node | None]) -> Node:
    given = {axis: index for axis, index in enumerate(indices) if index}
    if len(given) == 1 and (only := given[max(given)]).kind == "int":
        return t.take(x, only, max(given))
    if len(given) != len(indices):
        raise ValueError("several indices must be on the leading axes")
    return t.index(x, list(given.values()))


def _diff(
    t: Tracer, x: Node, n: int = 1, dim: int = -1, prepend: Node | None = None, append: Node | None = None
) -> Node:
    x = t.concat([part for part in (prepend, x, append) if part], dim)
    for _ in range(n):
        x = t.apply("sub", t.slice(x, dim, 1, None), t.slice(x, dim, None, -1))
    return x


def _linear(t: Tracer, x: Node, weight: Node, bias: Node | None = None) -> Node:
    product = t.matmul(x, composites.swap_axes(t, weight))
    return t.apply("add", product, bias) if bias else product


def _addmm(t: Tracer, bias: Node, a: Node, b: Node, beta: float = 1, alpha: float = 1) -> Node:
    return t.apply("add", t.apply("mul", t.matmul(a, b), alpha), t.apply("mul", bias, beta))


def _layer_norm(
    t: Tracer,
    x: Node,
    normalized_shape: Sequence[int],
    weight: Node | None = None,
    bias: Node | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Node:
    return composites.norm(t, x, -len(normalized_shape), eps, weight, bias, centered=True)


def _rms_norm(
    t: Tracer, x: Node, normalized_shape: Sequence[int], weight: Node | None = None, eps: float | None = None
) -> Node:
    epsilon = float(np.finfo(np.float32).eps) if eps is None else eps
    return composites.norm(t, x, -len(normalized_shape), epsilon, weight, None, centered=False)


def _dropout(t: Tracer, x: Node, p: float, train: bool) -> Node:
    if train and p:
        raise ValueError("it is in training mode; call model.eval() before exporting")
    return x


def _attention(
    t: Tracer,
    query: Node,
    key: Node,
    value: Node,
    attn_mask: Node | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Node:
    return composites.attention(t, _dropout(t, query, dropout_p, True), key, value, attn_mask, is_causal, scale)


_SAME_NAME = ["mul", "pow", "neg", "abs", "reciprocal", "sqrt", "exp", "log", "sin", "cos", "tanh", "erf", "sigmoid"]
_SAME_NAME += ["maximum", "minimum", "floor", "where"]

# Their result has memory of its own, so it may be changed in place.
FRESH: dict[str, Lowering] = {
    **{name: _function(name) for name in _SAME_NAME},
    **{f"logical_{name}": _function(name) for name in ("not", "and", "or")},
    **{f"bitwise_{name}": _bitwise(name) for name in ("not", "and", "or")},
    **{name: _reduction(name) for name in ("mean", "sum", "any")},
    **dict.fromkeys(["matmul", "mm", "bmm"], lambda t, a, b: t.matmul(a, b)),
    **dict.fromkeys(["clone", "lift_fresh_copy"], lambda t, x: x),
    **dict.fromkeys(["softmax", "_softmax", "_safe_softmax"], lambda t, x, dim, dtype=None: t.along("softmax", x, dim)),
    "__and__": _bitwise("and"),
    "__or__": _bitwise("or"),
    "add": _scaled("add"),
    "sub": _scaled("sub"),
    "rsub": lambda t, a, b: t.apply("sub", b, a),
    "div": _div,
    "floor_divide": _function("floor_div"),
    "remainder": _function("mod"),
    "square": lambda t, x: t.apply("mul", x, x),
    "rsqrt": lambda t, x: t.apply("reciprocal", t.apply("sqrt", x)),
    "lt": _function("less"),
    "le": _function("less_equal"),
    "gt": lambda t, a, b: t.apply("less", b, a),
    "ge": lambda t, a, b: t.apply("less_equal", b, a),
    "eq": _function("equal"),
    "ne": lambda t, a, b: t.apply("not", t.apply("equal", a, b)),
    "masked_fill": lambda t, x, mask, value: t.apply("where", mask, t.cast(t.node_of(value), x.kind), x),
    "relu": lambda t, x: t.apply("maximum", x, 0.0),
    "leaky_relu": lambda t, x, negative_slope=0.01: composites.leaky_relu(t, x, negative_slope),
    "clamp": lambda t, x, min=None, max=None: composites.clamp(t, x, min, max),
    "hardtanh": lambda t, x, min_val=-1.0, max_val=1.0: composites.clamp(t, x, min_val, max_val),
    "relu6": lambda t, x: composites.clamp(t, x, 0.0, 6.0),
    "silu": lambda t, x: t.apply("mul", x, t.apply("sigmoid", x)),
    "gelu": lambda t, x, approximate="none": composites.gelu(t, x, approximate),
    "amax": _reduction("max"),
    "cumsum": lambda t, x, dim, dtype=None: t.along("cumsum", _as(t, x, dtype), dim),
    "diff": _diff,
    "arange": lambda t, *bounds, dtype=None: _as(t, t.literal(np.arange(*bounds)), dtype),
    "scalar_tensor": lambda t, value, dtype=None: _full(t, [], value, dtype or Dtype("float32")),
    "full": _full,
    "ones": lambda t, size, dtype=None: _full(t, size, 1.0, dtype),
    "zeros": lambda t, size, dtype=None: _full(t, size, 0.0, dtype),
    "new_ones": lambda t, x, size, dtype=None: _full(t, size, 1, dtype, x),
    "new_zeros": lambda t, x, size, dtype=None: _full(t, size, 0, dtype, x),
    "full_like": lambda t, x, value, dtype=None: _full(t, x.shape, value, dtype, x),
    "ones_like": lambda t, x, dtype=None: _full(t, x.shape, 1, dtype, x),
    "zeros_like": lambda t, x, dtype=None: _full(t, x.shape, 0, dtype, x),
    "tril": lambda t, x, diagonal=0: composites.triangle(t, x, diagonal, upper=False),
    "triu": lambda t, x, diagonal=0: composites.triangle(t, x, diagonal, upper=True),
    "cat": lambda t, parts, dim=0: t.concat(parts, dim),
    "stack": lambda t, parts, dim=0: t.concat([composites.unsqueeze(t, part, [dim]) for part in parts], dim),
    "repeat_interleave": _repeat_interleave,
    "index": _index,
    "index_select": lambda t, x, dim, index: t.take(x, t.reshape(index, [-1]), dim),
    "embedding": lambda t, table, indices, *for_gradients: t.take(table, indices, 0),
    "outer": lambda t, a, b: t.apply("mul", t.reshape(a, [-1, 1]), b),
    "linear": _linear,
    "addmm": _addmm,
    "layer_norm": _layer_norm,
    "native_layer_norm": lambda t, *arguments: [_layer_norm(t, *arguments)],
    "rms_norm": _rms_norm,
    "scaled_dot_product_attention": _attention,
    "_to_copy": _to,
    "sym_size": lambda t, x, dim: x.shape[dim],
    "sym_numel": lambda t, x: x.size,
}

# Their result may share memory with their input.
VIEWS: dict[str, Lowering] = {
    **dict.fromkeys(["alias", "detach", "detach_", "contiguous", "lift_fresh"], lambda t, x: x),
    **dict.fromkeys(["view", "reshape", "_unsafe_view"], lambda t, x, shape: t.reshape(x, shape)),
    **dict.fromkeys(["view_as", "reshape_as"], lambda t, x, other: t.reshape(x, other.shape)),
    **dict.fromkeys(["split", "split_with_sizes"], lambda t, x, sizes, dim=0: composites.split(t, x, sizes, dim)),
    "to": _to,
    "type_as": _to,
    "dropout": _dropout,
    "flatten": _flatten,
    "unflatten": lambda t, x, dim, sizes: t.reshape(x, (*x.shape[:dim], *sizes, *x.shape[axis_of(dim, x.rank) + 1 :])),
    "unsqueeze": lambda t, x, dim: composites.unsqueeze(t, x, [dim]),
    "squeeze": lambda t, x, dim=None: composites.squeeze(t, x, [dim] if isinstance(dim, int) else dim),
    "expand": _expand,
    "permute": lambda t, x, dims: t.transpose(x, dims),
    "transpose": composites.swap_axes,
    "t": lambda t, x: t.transpose(x, reversed(range(x.rank))),
    "numpy_T": lambda t, x: t.transpose(x, reversed(range(x.rank))),
    "slice": lambda t, x, dim=0, start=None, end=None, step=1: t.slice(x, dim, start, end, step),
    "select": lambda t, x, dim, index: t.take(x, t.literal(index), dim),
    "chunk": lambda t, x, chunks, dim=0: composites.split(t, x, -(-x.shape[dim] // chunks), dim),
}

# Sizes are Python numbers, and these compute on them.
_ARITHMETIC = ["add", "sub", "mul", "floordiv", "truediv", "mod", "neg", "eq", "ne", "lt", "le", "gt", "ge", "getitem"]
SIZE_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"_operator.{name}": getattr(operator, name) for name in _ARITHMETIC},
    "torch.sym_max": max,
    "torch.sym_min": min,
    "torch.sym_float": float,
}

ASSERTIONS = {"_assert_tensor_metadata", "_assert_scalar", "sym_constrain_range", "sym_constrain_range_for_size"}
