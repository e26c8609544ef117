"""Lowers the ATen operators behind torch.nn's layers and activations to primitives."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mpkc.frontend.lowering import composites
from mpkc.frontend.torch import aten_images
from mpkc.frontend.trace.node import Node
from mpkc.frontend.trace.tracer import Tracer

Lowering = Callable[..., Any]


def _linear(t: Tracer, x: Node, weight: Node, bias: Node | None = None) -> Node:
    product = t.matmul(x, composites.swap_axes(t, weight) if weight.rank > 1 else weight)
    return t.apply("add", product, bias) if bias else product


def _addmm(t: Tracer, bias: Node, a: Node, b: Node, beta: float = 1, alpha: float = 1) -> Node:
    product = t.apply("mul", t.matmul(a, b), alpha)
    return t.apply("add", product, t.apply("mul", bias, beta)) if beta else product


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


def _group_norm(
    t: Tracer, x: Node, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, cudnn_enabled: bool = True
) -> Node:
    return composites.group_norm(t, x, groups, weight, bias, eps)


def _batch_norm(
    t: Tracer, x: Node, weight: Any, bias: Any, mean: Node, variance: Node, training: bool, *rest: Any
) -> Node:
    return composites.batch_norm(t, composites.unless_training(x, training), weight, bias, mean, variance, rest[1])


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
    masks = [attn_mask] if attn_mask else []
    masks += [composites.band(t, query.shape[-2], key.shape[-2])] if is_causal else []
    return composites.attention(t, composites.unless_training(query, dropout_p), key, value, masks, scale)


def _multi_head_attention(
    t: Tracer,
    query: Node,
    key: Node,
    value: Node,
    width: int,
    heads: int,
    qkv_weight: Node,
    qkv_bias: Node,
    out_weight: Node,
    out_bias: Node,
    mask: Node | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> list[Node]:
    """Lowers the fast path of torch.nn's layer, which only self-attention takes. Its mask marks what is hidden."""
    if not query is key is value:
        raise ValueError("its queries, keys and values must be one tensor")
    batch, length = query.shape[:2]
    packed = t.reshape(_linear(t, query, qkv_weight, qkv_bias), (batch, length, 3, heads, -1))
    query, key, value = (t.transpose(t.take(packed, t.literal(i), 2), [0, 2, 1, 3]) for i in range(3))
    scores = t.apply("mul", t.matmul(query, composites.swap_axes(t, key)), (width // heads) ** -0.5)
    if mask:
        hidden = t.cast(t.reshape(mask, (batch, 1, 1, length)) if mask_type == 1 else mask, "bool")
        scores = t.apply("where", hidden, -np.inf, scores)
    weights = t.along("softmax", scores, -1)
    joined = t.reshape(t.transpose(t.matmul(weights, value), [0, 2, 1, 3]), (batch, length, width))
    result = _linear(t, joined, out_weight, out_bias)
    return [result, t.reduce("mean", weights, [1], keep=False) if average_attn_weights else weights]


def _encoder_layer(t: Tracer, x: Node, *given: Any) -> Node:
    attention, (use_gelu, norm_first, epsilon), norms, layers = given[:6], given[6:9], given[9:13], given[13:17]
    mask, mask_type = (*given[17:], None, None)[:2]

    def block(x: Node, function: Callable[[Node], Node], norm_weight: Node, bias: Node) -> Node:
        if norm_first:
            return t.apply("add", x, function(composites.norm(t, x, -1, epsilon, norm_weight, bias, centered=True)))
        return composites.norm(t, t.apply("add", x, function(x)), -1, epsilon, norm_weight, bias, centered=True)

    def feed_forward(x: Node) -> Node:
        x = _linear(t, x, *layers[:2])
        return _linear(t, composites.gelu(t, x, "none") if use_gelu else t.apply("maximum", x, 0), *layers[2:])

    def attend(x: Node) -> Node:
        arguments: list[Any] = [x, x, x, *attention, mask, False, False, mask_type]
        return _multi_head_attention(t, *arguments)[0]

    x = block(x, attend, *norms[:2])
    return block(x, feed_forward, *norms[2:])


def _glu(t: Tracer, x: Node, dim: int = -1) -> Node:
    value, gate = composites.split(t, x, x.shape[dim] // 2, dim)
    return t.apply("mul", value, t.apply("sigmoid", gate))


def _softplus(t: Tracer, x: Node, beta: float = 1, threshold: float = 20) -> Node:
    scaled = t.apply("mul", x, beta)
    return t.apply("where", t.apply("less", threshold, scaled), x, t.apply("div", composites.softplus(t, scaled), beta))


OPERATORS: dict[str, Lowering] = {
    "addmm": _addmm,
    "baddbmm": _addmm,
    "softmax": lambda t, x, dim, dtype=None: t.along("softmax", x, dim),
    "_softmax": lambda t, x, dim, half_to_float: t.along("softmax", x, dim),
    "log_softmax": lambda t, x, dim, dtype=None: composites.log_softmax(t, x, dim),
    "_log_softmax": lambda t, x, dim, half_to_float: composites.log_softmax(t, x, dim),
    "_safe_softmax": lambda t, x, dim, dtype=None: composites.safe_softmax(t, x, dim),
    "linear": _linear,
    "layer_norm": _layer_norm,
    "native_layer_norm": lambda t, *arguments: [_layer_norm(t, *arguments)],
    "rms_norm": _rms_norm,
    "group_norm": _group_norm,
    "native_group_norm": lambda t, x, weight, bias, *sizes: [_group_norm(t, x, sizes[3], weight, bias, sizes[4])],
    "batch_norm": _batch_norm,
    "_native_batch_norm_legit_no_training": lambda t, x, norm_weight, bias, mean, variance, _, eps: [
        composites.batch_norm(t, x, norm_weight, bias, mean, variance, eps)
    ],
    "scaled_dot_product_attention": _attention,
    "_native_multi_head_attention": _multi_head_attention,
    "_transformer_encoder_layer_fwd": _encoder_layer,
    "relu": lambda t, x: t.apply("maximum", x, 0),
    "relu6": lambda t, x: composites.clamp(t, x, 0, 6),
    "leaky_relu": lambda t, x, negative_slope=0.01: composites.leaky_relu(t, x, negative_slope),
    "prelu": lambda t, x, weight: composites.leaky_relu(t, x, t.reshape(weight, [-1] + [1] * (x.rank - 2))),
    "hardtanh": lambda t, x, min_val=-1.0, max_val=1.0: composites.clamp(t, x, min_val, max_val),
    "hardsigmoid": lambda t, x: composites.hard_sigmoid(t, x),
    "hardswish": lambda t, x: t.apply("mul", x, composites.hard_sigmoid(t, x)),
    "elu": lambda t, x, alpha=1.0, scale=1.0, input_scale=1.0: composites.elu(t, x, alpha, scale, input_scale),
    "selu": lambda t, x: composites.elu(t, x, 1.6732632, 1.050701),
    "celu": lambda t, x, alpha=1.0: composites.elu(t, x, alpha, 1, 1 / alpha),
    "silu": lambda t, x: composites.silu(t, x),
    "gelu": lambda t, x, approximate="none": composites.gelu(t, x, approximate),
    "mish": composites.mish,
    "glu": _glu,
    "softplus": _softplus,
    "log_sigmoid": lambda t, x: t.apply("neg", composites.softplus(t, t.apply("neg", x))),
    **aten_images.OPERATORS,
}
