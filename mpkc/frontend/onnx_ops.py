"""ONNX operators in primitives. Inputs are positional and attributes are keywords, so an unknown one is refused."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from onnx import helper

from mpkc.frontend import composites
from mpkc.frontend.node import Node, kind_of
from mpkc.frontend.tracer import Tracer, axis_of

Lowering = Callable[..., Node | Sequence[Node]]


def _ints(t: Tracer, value: Node | Sequence[int]) -> list[int]:
    """Later opsets moved many attributes to inputs."""
    return t.integers(value) if isinstance(value, Node) else list(value)


def _function(name: str) -> Lowering:
    return lambda t, *inputs: t.apply(name, *inputs)


def _folded(name: str) -> Lowering:
    return lambda t, *inputs: reduce(partial(t.apply, name), inputs)


def _reduction(name: str) -> Lowering:
    def lower(t: Tracer, x: Node, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Node:
        chosen = _ints(t, axes or [])
        return x if noop_with_empty_axes and not chosen else t.reduce(name, x, chosen, bool(keepdims))

    return lower


def _constant(t: Tracer, **attribute: Any) -> Node:
    (value,) = attribute.values()
    return t.node_of(value)


def _constant_of_shape(t: Tracer, shape: Node, *, value: Node | None = None) -> Node:
    return t.broadcast(t.reshape(value, []) if value else t.literal(0.0), t.integers(shape))


def _cast(t: Tracer, x: Node, *, to: int, saturate: int = 1, round_mode: str = "up") -> Node:
    dtype = helper.tensor_dtype_to_np_dtype(to)
    if dtype.kind in "iu" and dtype.itemsize < 4 and x.kind != "bool":
        raise ValueError(f"a cast to {dtype.name} may wrap around")
    return t.cast(x, kind_of(dtype))


def _reshape(t: Tracer, x: Node, shape: Node, *, allowzero: int = 0) -> Node:
    return t.reshape(x, [size if size or allowzero else x.shape[i] for i, size in enumerate(t.integers(shape))])


def _slice(t: Tracer, x: Node, starts: Any, ends: Any, axes: Any = None, steps: Node | None = None) -> Node:
    firsts = _ints(t, starts)
    chosen, strides = _ints(t, axes or range(len(firsts))), _ints(t, steps or [1] * len(firsts))
    for axis, start, end, step in zip(chosen, firsts, _ints(t, ends), strides, strict=True):
        x = t.slice(x, axis, max(start, -x.shape[axis]), end, step)
    return x


def _split(t: Tracer, x: Node, split: Any = None, *, axis: int = 0, num_outputs: int) -> list[Node]:
    return composites.split(t, x, _ints(t, split) if split else -(-x.shape[axis] // num_outputs), axis)


def _gather_nd(t: Tracer, x: Node, indices: Node, *, batch_dims: int = 0) -> Node:
    if batch_dims:
        raise ValueError("batch_dims must be 0")
    return t.index(x, [t.take(indices, t.literal(i), -1) for i in range(indices.shape[-1])])


def _gemm(
    t: Tracer,
    a: Node,
    b: Node,
    c: Node | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Node:
    a, b = composites.swap_axes(t, a) if transA else a, composites.swap_axes(t, b) if transB else b
    product = t.apply("mul", t.matmul(a, b), alpha)
    return t.apply("add", product, t.apply("mul", c, beta)) if c else product


def _softmax(t: Tracer, x: Node, *, axis: int | None = None, opset: int) -> Node:
    axis = axis_of(axis if axis is not None else -1 if opset >= 13 else 1, x.rank)
    if opset >= 13 or axis == x.rank - 1:
        return t.along("softmax", x, axis)
    return t.reshape(t.along("softmax", t.reshape(x, (*x.shape[:axis], -1)), -1), x.shape)


def _norm(centered: bool) -> Lowering:
    def lower(
        t: Tracer,
        x: Node,
        gain: Node,
        bias: Node | None = None,
        *,
        axis: int = -1,
        epsilon: float = 1e-5,
        stash_type: int = 1,
    ) -> Node:
        return composites.norm(t, x, axis, epsilon, gain, bias, centered)

    return lower


def _attention(
    t: Tracer,
    query: Node,
    key: Node,
    value: Node,
    mask: Node | None = None,
    *,
    is_causal: int = 0,
    scale: float | None = None,
    softcap: float = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    softmax_precision: int = 0,
) -> Node:
    if query.rank != 4 or softcap or (mask and mask.shape[-1] != key.shape[-2]):
        raise ValueError("it must have inputs of rank 4, no soft cap, and a mask as long as the keys")
    return composites.attention(t, query, key, value, mask, bool(is_causal), scale)


def _rotary_embedding(
    t: Tracer,
    x: Node,
    cos: Node,
    sin: Node,
    positions: Node | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Node:
    heads = x if x.rank == 4 else t.reshape(x, (*x.shape[:2], num_heads, -1))
    dims = rotary_embedding_dim or heads.shape[-1]
    cos, sin = (t.take(table, positions, 0) if positions else table for table in (cos, sin))
    cos, sin = (composites.unsqueeze(t, table, [1 if x.rank == 4 else 2]) for table in (cos, sin))
    cuts = [(0, dims, 2), (1, dims, 2)] if interleaved else [(0, dims // 2, 1), (dims // 2, dims, 1)]
    real, imaginary = (t.slice(heads, -1, *cut) for cut in cuts)
    times = partial(t.apply, "mul")
    parts = [
        t.apply("sub", times(real, cos), times(imaginary, sin)),
        t.apply("add", times(real, sin), times(imaginary, cos)),
    ]
    pairs = t.concat(
        [composites.unsqueeze(t, part, [-1 if interleaved else -2]) for part in parts], -1 if interleaved else -2
    )
    rotated = t.reshape(pairs, (*heads.shape[:-1], dims))
    if dims < heads.shape[-1]:
        rotated = t.concat([rotated, t.slice(heads, -1, dims, None)], -1)
    return t.reshape(rotated, x.shape)


def _dropout(t: Tracer, x: Node, ratio: Any = None, training: Node | None = None, *, seed: int = 0) -> Node:
    if training and t.integers(training)[0]:
        raise ValueError("it is in training mode; call model.eval() before exporting")
    return x


_SAME_NAME = ["Add", "Sub", "Mul", "Pow", "Neg", "Abs", "Reciprocal", "Sqrt", "Exp", "Log", "Sin", "Cos", "Tanh", "Erf"]
_SAME_NAME += ["Sigmoid", "Floor", "Less", "Equal", "Not", "And", "Or", "Where"]

OPERATORS: dict[str, Lowering] = {
    **{name: _function(name.lower()) for name in _SAME_NAME},
    "Div": lambda t, a, b: t.apply("div" if a.kind == "float" else "trunc_div", a, b),
    "Mod": lambda t, a, b: t.apply("mod", a, b),
    "LessOrEqual": _function("less_equal"),
    "Greater": lambda t, a, b: t.apply("less", b, a),
    "GreaterOrEqual": lambda t, a, b: t.apply("less_equal", b, a),
    "IsNaN": lambda t, x: t.apply("not", t.apply("equal", x, x)),
    "Max": _folded("maximum"),
    "Min": _folded("minimum"),
    "Sum": _folded("add"),
    "Relu": lambda t, x: t.apply("maximum", x, 0.0),
    "LeakyRelu": lambda t, x, *, alpha=0.01: composites.leaky_relu(t, x, alpha),
    "Clip": lambda t, x, min=None, max=None: composites.clamp(t, x, min, max),
    "Gelu": lambda t, x, *, approximate="none": composites.gelu(t, x, approximate),
    "Swish": lambda t, x, *, alpha=1.0: t.apply("mul", x, t.apply("sigmoid", t.apply("mul", x, alpha))),
    "Identity": lambda t, x: x,
    "Dropout": _dropout,
    "Cast": _cast,
    "CastLike": lambda t, x, like, *, saturate=1: t.cast(x, like.kind),
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Shape": lambda t, x, *, start=0, end=None: t.literal(np.array(x.shape[start:end], np.int64)),
    "Size": lambda t, x: t.literal(x.size),
    "Range": lambda t, start, limit, delta: t.literal(np.arange(*(t.dense(x).item() for x in (start, limit, delta)))),
    "Reshape": _reshape,
    "Flatten": lambda t, x, *, axis=1: t.reshape(x, [math.prod(x.shape[:axis]), math.prod(x.shape[axis:])]),
    "Squeeze": lambda t, x, axes=None: composites.squeeze(t, x, _ints(t, axes) if axes else None),
    "Unsqueeze": lambda t, x, axes: composites.unsqueeze(t, x, _ints(t, axes)),
    "Transpose": lambda t, x, *, perm=None: t.transpose(x, perm or reversed(range(x.rank))),
    "Expand": lambda t, x, shape: t.broadcast(x, t.integers(shape)),
    "Slice": _slice,
    "Split": _split,
    "Concat": lambda t, *parts, axis: t.concat(parts, axis),
    "Gather": lambda t, x, indices, *, axis=0: t.take(x, indices, axis),
    "GatherND": _gather_nd,
    "Trilu": lambda t, x, k=None, *, upper=1: composites.triangle(t, x, t.integers(k)[0] if k else 0, bool(upper)),
    "CumSum": lambda t, x, axis: t.along("cumsum", x, t.integers(axis)[0]),
    "ReduceMean": _reduction("mean"),
    "ReduceSum": _reduction("sum"),
    "ReduceMax": _reduction("max"),
    "MatMul": lambda t, a, b: t.matmul(a, b),
    "Gemm": _gemm,
    "Softmax": _softmax,
    "LayerNormalization": _norm(centered=True),
    "RMSNormalization": _norm(centered=False),
    "Attention": _attention,
    "RotaryEmbedding": _rotary_embedding,
}
# Exporters spell these attributes out even where they change nothing.
NEUTRAL_ATTRIBUTES = {("CumSum", "exclusive"), ("CumSum", "reverse"), ("Mod", "fmod")}
