"""Lowers ONNX operators. Inputs are positional and attributes are keywords, so an unknown attribute is refused."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from onnx import helper

from mpkc.frontend.lowering import composites, indexing, sorting
from mpkc.frontend.lowering.einsum import einsum
from mpkc.frontend.onnx import attention as onnx_attention
from mpkc.frontend.onnx import images as onnx_images
from mpkc.frontend.onnx.attributes import require_one_of
from mpkc.frontend.trace.node import Node, kind_of
from mpkc.frontend.trace.tracer import Tracer, axis_of

Lowering = Callable[..., Node | Sequence[Node]]

# As the end of a slice, these mean "to the end" in ONNX Runtime, even where the step is negative.
_OPEN_ENDS = (2**31 - 1, 2**63 - 1)


def _ints(t: Tracer, value: Node | Sequence[int] | None) -> list[int]:
    """Later opsets moved many attributes to inputs. One that is left out gives an empty list, and means the same."""
    return t.integers(value) if isinstance(value, Node) else list(value or ())


def _function(name: str) -> Lowering:
    return lambda t, *inputs: t.apply(name, *inputs)


def _folded(name: str) -> Lowering:
    return lambda t, *inputs: reduce(partial(t.apply, name), inputs)


def _reduction(how: str | Callable[[Tracer, Node, Sequence[int]], Node]) -> Lowering:
    def lower(t: Tracer, x: Node, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Node:
        chosen = _ints(t, axes)
        if noop_with_empty_axes and not chosen:
            x, chosen, keepdims = composites.unsqueeze(t, x, [0]), [0], 0
        reduced = t.reduce(how, x, chosen) if isinstance(how, str) else how(t, x, chosen)
        return composites.kept(t, t.cast(reduced, x.kind), chosen, bool(keepdims))

    return lower


def _constant(t: Tracer, **attribute: Any) -> Node:
    ((name, value),) = attribute.items()
    if name == "value_string":
        raise ValueError("it holds a string")
    return t.literal(np.array(value, np.int64)) if name == "value_ints" else t.node_of(value)


def _constant_of_shape(t: Tracer, shape: Node, *, value: Node | None = None) -> Node:
    return t.broadcast(t.reshape(value, []) if value else t.literal(0.0), t.integers(shape))


def _cast(t: Tracer, x: Node, *, to: int, saturate: int = 1, round_mode: str = "up") -> Node:
    return t.cast(x, kind_of(helper.tensor_dtype_to_np_dtype(to)))


def _reshape(t: Tracer, x: Node, shape: Node, *, allowzero: int = 0) -> Node:
    return t.reshape(x, [size if size or allowzero else x.shape[i] for i, size in enumerate(t.integers(shape))])


def _slice(t: Tracer, x: Node, starts: Any, ends: Any, axes: Any = None, steps: Node | None = None) -> Node:
    firsts = _ints(t, starts)
    chosen = _ints(t, axes) or range(len(firsts))
    strides = _ints(t, steps) or [1] * len(firsts)
    for axis, start, end, step in zip(chosen, firsts, _ints(t, ends), strides, strict=True):
        # Going backwards from before the first element, ONNX takes that element, and Python none.
        start = max(start, -x.shape[axis]) if step < 0 else start
        x = t.slice(x, axis, start, None if end in _OPEN_ENDS else end, step)
    return x


def _split(t: Tracer, x: Node, split: Any = None, *, axis: int = 0, num_outputs: int) -> list[Node]:
    length = x.shape[axis]
    part = -(-length // num_outputs)
    sizes = _ints(t, split) or [part] * (num_outputs - 1) + [length - part * (num_outputs - 1)]
    if sum(sizes) != length or min(sizes) < 0:
        raise ValueError(f"an axis of length {length} can't be split into {sizes}")
    return composites.split(t, x, sizes, axis)


def _components(t: Tracer, indices: Node) -> list[Node]:
    return [t.take(indices, t.literal(i), -1) for i in range(indices.shape[-1])]


def _gather_nd(t: Tracer, x: Node, indices: Node, *, batch_dims: int = 0) -> Node:
    return t.index(
        x, [*map(t.literal, np.indices(indices.shape[:-1], sparse=True)[:batch_dims]), *_components(t, indices)]
    )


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
    return t.apply("add", product, t.apply("mul", c, beta)) if c and beta else product


def _softmax(along: Callable[[Tracer, Node, int], Node]) -> Lowering:
    def lower(t: Tracer, x: Node, *, axis: int | None = None, opset: int) -> Node:
        axis = axis_of(axis if axis is not None else -1 if opset >= 13 else 1, x.rank)
        if opset >= 13 or axis == x.rank - 1:
            return along(t, x, axis)
        return t.reshape(along(t, t.reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:]))), -1), x.shape)

    return lower


def _norm(centered: bool) -> Lowering:
    def lower(
        t: Tracer,
        x: Node,
        norm_weight: Node,
        bias: Node | None = None,
        *,
        axis: int = -1,
        epsilon: float = 1e-5,
        stash_type: int = 1,
    ) -> list[Node]:
        mean, scale = composites.statistics(t, x, axis, epsilon, centered)
        return [composites.norm(t, x, axis, epsilon, norm_weight, bias, centered), *filter(None, [mean]), scale]

    return lower


def _scatter_nd(t: Tracer, x: Node, indices: Node, updates: Node, *, reduction: str = "none") -> Node:
    return indexing.put_at(t, x, _components(t, indices), updates, _adds(reduction))


def _scatter_elements(
    t: Tracer, x: Node, places: Node, updates: Node, *, axis: int = 0, reduction: str = "none"
) -> Node:
    return indexing.scatter(t, x, places, updates, axis, _adds(reduction))


def _adds(reduction: str) -> bool:
    require_one_of("reduction", reduction, ["none", "add"])
    return reduction == "add"


def _top_k(t: Tracer, x: Node, count: Node, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Node]:
    return sorting.top_k(t, x, t.integers(count)[0], axis, bool(largest))


def _one_hot(t: Tracer, places: Node, depth: Node, values: Node, *, axis: int = -1) -> Node:
    (count,), unsqueezed = t.integers(depth), composites.unsqueeze(t, t.cast(places, "int"), [axis])
    classes = t.reshape(
        t.literal(np.arange(count)), [count, *[1] * (unsqueezed.rank - 1 - axis_of(axis, unsqueezed.rank))]
    )
    is_hot = t.apply(
        "or", t.apply("equal", unsqueezed, classes), t.apply("equal", t.apply("add", unsqueezed, count), classes)
    )
    return t.apply("where", is_hot, t.take(values, t.literal(1), 0), t.take(values, t.literal(0), 0))


def _tensor_scatter(
    t: Tracer, cache: Node, new: Node, starts: Node | None = None, *, axis: int = -2, mode: str = "linear"
) -> Node:
    require_one_of("mode", mode, ["linear", "circular"])

    def put(batch: int) -> Node:
        places = t.literal(np.arange(new.shape[axis]))
        places = t.apply("add", places, t.slice(starts, 0, batch, batch + 1)) if starts else places
        places = t.apply("mod", places, cache.shape[axis]) if mode == "circular" else places
        return t.put(t.slice(cache, 0, batch, batch + 1), places, t.slice(new, 0, batch, batch + 1), axis)

    return t.concat([put(batch) for batch in range(cache.shape[0])], 0)


def _pad(
    t: Tracer, x: Node, pads: Node, value: Node | None = None, axes: Node | None = None, *, mode: str = "constant"
) -> Node:
    require_one_of("mode", mode, ["constant", "reflect", "edge", "wrap"])
    sizes = t.integers(pads)
    chosen = _ints(t, axes) if axes else range(x.rank)
    fill = t.reshape(value, []) if value and value.size else 0
    for axis, before, after in zip(chosen, sizes[: len(chosen)], sizes[len(chosen) :], strict=True):
        x = indexing.pad(t, x, axis, before, after, mode, fill)
    return x


def _cumsum(t: Tracer, x: Node, axis: Node, *, exclusive: int = 0, reverse: int = 0) -> Node:
    (along,) = t.integers(axis)
    x = t.slice(x, along, None, None, -1 if reverse else 1)
    x = indexing.pad(t, x, along, 1, -1) if exclusive else x
    return t.slice(t.along("cumsum", x, along), along, None, None, -1 if reverse else 1)


def _arg(sign: int) -> Lowering:
    def lower(t: Tracer, x: Node, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Node:
        x = t.slice(
            x if sign > 0 else composites.reversed_order(t, x), axis, None, None, -1 if select_last_index else 1
        )
        found = t.reduce("argmax", x, [axis], bool(keepdims))
        return t.apply("sub", x.shape[axis] - 1, found) if select_last_index else found

    return lower


def _batch_norm(
    t: Tracer,
    x: Node,
    *values: Node,
    epsilon: float = 1e-5,
    momentum: float = 0,
    training_mode: int = 0,
    num_outputs: int,
) -> Node:
    norm_weight, bias, mean, variance = values
    # Before opset 14, only the node's extra outputs show that it is in training mode.
    x = composites.unless_training(x, training_mode or num_outputs > 1)
    return composites.batch_norm(t, x, norm_weight, bias, mean, variance, epsilon)


def _group_norm(
    t: Tracer, x: Node, norm_weight: Node, bias: Node, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Node:
    # Before opset 21, the norm weight and the bias have one value for each group.
    norm_weight, bias = (
        composites.repeat_each(t, parameter, x.shape[1] // parameter.size, 0) for parameter in (norm_weight, bias)
    )
    return composites.group_norm(t, x, num_groups, norm_weight, bias, epsilon)


def _is_inf(t: Tracer, x: Node, *, detect_negative: int = 1, detect_positive: int = 1) -> Node:
    ends = [end for end, wanted in ((-math.inf, detect_negative), (math.inf, detect_positive)) if wanted] or [math.nan]
    return reduce(partial(t.apply, "or"), (t.apply("equal", x, end) for end in ends))


def _lp_normalization(t: Tracer, x: Node, *, axis: int = -1, p: int = 2) -> Node:
    length = composites.vector_norm(t, x, p, [axis])
    return t.apply("where", t.apply("equal", length, 0.0), 0.0, t.apply("div", x, length))


def _gelu(t: Tracer, x: Node, *, approximate: str = "none") -> Node:
    require_one_of("approximate", approximate, ["none", "tanh"])
    return composites.gelu(t, x, approximate)


def _dropout(t: Tracer, x: Node, ratio: Any = None, training: Node | None = None, *, seed: int = 0) -> list[Node]:
    return [composites.unless_training(x, training and t.integers(training)[0]), t.broadcast(t.literal(True), x.shape)]


_SAME_NAME = ["Add", "Sub", "Mul", "Neg", "Abs", "Reciprocal", "Sqrt", "Exp", "Log", "Expm1", "Log1p", "Erf", "Sigmoid"]
_SAME_NAME += ["Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"]
_SAME_NAME += ["Floor", "Ceil", "Round", "Less", "Equal", "Not", "And", "Or", "Where"]

OPERATORS: dict[str, Lowering] = {
    **{name: _function(name.lower()) for name in _SAME_NAME},
    **{f"Reduce{name}": _reduction(name.lower()) for name in ("Sum", "Prod", "Max", "Min")},
    "Div": lambda t, a, b: t.apply("div" if a.kind == "float" else "trunc_div", a, b),
    "Pow": lambda t, a, b: t.cast(t.apply("pow", a, b), a.kind),
    "Mod": lambda t, a, b, *, fmod=0: t.apply("fmod" if fmod else "mod", a, b),
    "LessOrEqual": _function("less_equal"),
    "Greater": lambda t, a, b: t.apply("less", b, a),
    "GreaterOrEqual": lambda t, a, b: t.apply("less_equal", b, a),
    "Xor": lambda t, a, b: composites.negated(t, "equal", a, b),
    "IsNaN": composites.is_nan,
    "IsInf": _is_inf,
    "Sign": composites.sign,
    "Max": _folded("maximum"),
    "Min": _folded("minimum"),
    "Sum": _folded("add"),
    "Mean": lambda t, *inputs: t.apply("div", reduce(partial(t.apply, "add"), inputs), len(inputs)),
    "Relu": lambda t, x: t.apply("maximum", x, 0),
    "LeakyRelu": lambda t, x, *, alpha=0.01: composites.leaky_relu(t, x, alpha),
    "PRelu": composites.leaky_relu,
    "ThresholdedRelu": lambda t, x, *, alpha=1.0: t.apply("where", t.apply("less", alpha, x), x, 0.0),
    "Elu": lambda t, x, *, alpha=1.0: composites.elu(t, x, alpha),
    "Selu": lambda t, x, *, alpha=1.6732632, gamma=1.050701: composites.elu(t, x, alpha, gamma),
    "Celu": lambda t, x, *, alpha=1.0: composites.elu(t, x, alpha, 1, 1 / alpha),
    "Softplus": composites.softplus,
    "Softsign": lambda t, x: t.apply("div", x, t.apply("add", t.apply("abs", x), 1.0)),
    "Mish": composites.mish,
    "HardSigmoid": lambda t, x, *, alpha=0.2, beta=0.5: composites.hard_sigmoid(t, x, alpha, beta),
    "HardSwish": lambda t, x: t.apply("mul", x, composites.hard_sigmoid(t, x)),
    "Clip": lambda t, x, min=None, max=None: composites.clamp(t, x, min, max),
    "Gelu": _gelu,
    "Swish": lambda t, x, *, alpha=1.0: composites.silu(t, x, alpha),
    "SwiGLU": lambda t, a, b, *, alpha=1.0: t.apply("mul", composites.silu(t, a, alpha), b),
    "GeGLU": lambda t, a, b, *, approximate="none": t.apply("mul", _gelu(t, a, approximate=approximate), b),
    "Identity": lambda t, x: x,
    "Dropout": _dropout,
    "Cast": _cast,
    "CastLike": lambda t, x, like, *, saturate=1: t.cast(x, like.kind),
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Shape": lambda t, x, *, start=0, end=None: t.literal(np.array(x.shape[start:end], np.int64)),
    "Size": lambda t, x: t.literal(x.size),
    "Range": lambda t, *bounds, stash_type=1: t.literal(np.arange(*(t.dense(x).item() for x in bounds))),
    "Reshape": _reshape,
    "Flatten": lambda t, x, *, axis=1: t.reshape(x, [math.prod(x.shape[:axis]), math.prod(x.shape[axis:])]),
    "Squeeze": lambda t, x, axes=None: composites.squeeze(t, x, _ints(t, axes) or None),
    "Unsqueeze": lambda t, x, axes: composites.unsqueeze(t, x, _ints(t, axes)),
    "Transpose": lambda t, x, *, perm=None: t.transpose(x, perm or reversed(range(x.rank))),
    "Expand": lambda t, x, shape: t.broadcast(x, t.integers(shape)),
    "Tile": lambda t, x, repeats: indexing.tile(t, x, t.integers(repeats)),
    "Pad": _pad,
    "Slice": _slice,
    "Split": _split,
    "Concat": lambda t, *parts, axis: t.concat(parts, axis),
    "Gather": lambda t, x, indices, *, axis=0: t.take(x, indices, axis),
    "GatherElements": lambda t, x, indices, *, axis=0: t.index(x, indexing.along_axis(t, indices, axis)),
    "GatherND": _gather_nd,
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "TensorScatter": _tensor_scatter,
    "Trilu": lambda t, x, k=None, *, upper=1: composites.triangle(t, x, t.integers(k)[0] if k else 0, bool(upper)),
    "TopK": _top_k,
    "OneHot": _one_hot,
    "NonZero": lambda t, x: t.nonzero(x),
    "CumSum": _cumsum,
    "ArgMax": _arg(1),
    "ArgMin": _arg(-1),
    # ONNX Runtime gives 0 for the mean of nothing, which the standard leaves undefined.
    "ReduceMean": _reduction(lambda t, x, axes: t.reduce("mean" if x.size else "sum", x, axes)),
    "ReduceL1": _reduction(lambda t, x, axes: composites.vector_norm(t, x, 1, axes)),
    "ReduceL2": _reduction(lambda t, x, axes: composites.vector_norm(t, x, 2, axes)),
    "ReduceSumSquare": _reduction(lambda t, x, axes: t.reduce("sum", t.apply("mul", x, x), axes)),
    "ReduceLogSum": _reduction(lambda t, x, axes: t.apply("log", t.reduce("sum", x, axes))),
    "ReduceLogSumExp": _reduction(composites.log_sum_exp),
    "MatMul": lambda t, a, b: t.matmul(a, b),
    "Gemm": _gemm,
    "Einsum": lambda t, *inputs, equation: einsum(t, equation, inputs),
    "Softmax": _softmax(lambda t, x, axis: t.along("softmax", x, axis)),
    "LogSoftmax": _softmax(composites.log_softmax),
    "LayerNormalization": _norm(centered=True),
    "RMSNormalization": _norm(centered=False),
    "SimplifiedLayerNormalization": _norm(centered=False),
    "BatchNormalization": _batch_norm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": lambda t, x, norm_weight, bias, *, epsilon=1e-5: composites.group_norm(
        t, x, x.shape[1], norm_weight, bias, epsilon
    ),
    "LpNormalization": _lp_normalization,
    **onnx_attention.OPERATORS,
    **onnx_images.OPERATORS,
}
