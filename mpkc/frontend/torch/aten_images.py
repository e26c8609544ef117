"""Lowers ATen's convolutions, pools and resizes to primitives."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from mpkc.frontend.lowering import composites, resampling, windows
from mpkc.frontend.lowering.resampling import Filter
from mpkc.frontend.lowering.windows import Window
from mpkc.frontend.trace.node import Node
from mpkc.frontend.trace.tracer import Tracer


def _per_axis(values: Sequence[int], count: int) -> list[int]:
    """A list of one number stands for all axes."""
    return [*values] * (count // len(values))


def _window(count: int, sizes: Sequence[int], *others: Sequence[int], ceil_mode: bool = False) -> Window:
    sizes, strides, pads, dilations = (_per_axis(values, count) for values in (sizes, *others))
    return Window(sizes, strides, dilations, pads * 2, ceil_mode)


def _batched(t: Tracer, x: Node, axes: int, layer: Callable[[Node], Node]) -> Node:
    return layer(x) if x.rank == axes + 2 else composites.squeeze(t, layer(composites.unsqueeze(t, x, [0])), [0])


def _conv(
    t: Tracer,
    x: Node,
    weight: Node,
    bias: Node | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] | str = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Node:
    window = _window(weight.rank - 2, weight.shape[2:], stride, [0] if isinstance(padding, str) else padding, dilation)

    def layer(x: Node) -> Node:
        return windows.convolve(t, x, weight, bias, window.keeping_size(x) if padding == "same" else window, groups)

    return _batched(t, x, weight.rank - 2, layer)


def _conv_transpose(
    t: Tracer,
    x: Node,
    weight: Node,
    bias: Node | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    output_padding: Sequence[int] = (0,),
    groups: int = 1,
    dilation: Sequence[int] = (1,),
) -> Node:
    axes = weight.rank - 2
    window = _window(axes, weight.shape[2:], stride, padding, dilation)

    def layer(x: Node) -> Node:
        lengths = window.transposed_lengths(x, _per_axis(output_padding, axes))
        return windows.convolve_transposed(t, x, weight, bias, window, groups, lengths)

    return _batched(t, x, axes, layer)


def _convolution(t: Tracer, *arguments: Any) -> Node:
    x, weight, bias, stride, padding, dilation, transposed, output_padding, groups = arguments
    if transposed:
        return _conv_transpose(t, x, weight, bias, stride, padding, output_padding, groups, dilation)
    return _conv(t, x, weight, bias, stride, padding, dilation, groups)


def _max_pool(
    axes: int,
    t: Tracer,
    x: Node,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Node:
    window = _window(axes, kernel_size, stride or kernel_size, padding, dilation, ceil_mode=ceil_mode)
    return _batched(t, x, axes, lambda x: windows.max_pool(t, x, window))


def _average_pool(
    axes: int,
    t: Tracer,
    x: Node,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Node:
    window = _window(axes, kernel_size, stride or kernel_size, padding, [1], ceil_mode=ceil_mode)
    if divisor_override:
        return t.apply("div", _batched(t, x, axes, lambda x: windows.sum_pool(t, x, window)), divisor_override)
    return _batched(t, x, axes, lambda x: windows.average_pool(t, x, window, count_include_pad))


def _adaptive_pool(t: Tracer, x: Node, sizes: Sequence[int]) -> Node:
    for axis, size in enumerate(sizes, x.rank - len(sizes)):
        if x.shape[axis] % size:
            raise ValueError("its output's sizes must divide those of its input")
        x = t.reduce("mean", t.reshape(x, (*x.shape[:axis], size, -1, *x.shape[axis + 1 :])), [axis + 1], keep=False)
    return x


def _resized_axes(x: Node, sizes: Sequence[int] | None, scales: Sequence[Any]) -> list[tuple[int, int, np.float32]]:
    """Returns each spatial axis with its new length, and the distance in the input between two outputs.

    The `vec` overloads give either sizes or one list of scales. The others give sizes, and may add a scale per axis.
    """
    lengths = x.shape[2:]
    scales = scales[0] if scales and isinstance(scales[0], list) else [*scales, *[None] * len(lengths)]
    sizes = sizes or [math.floor(length * scale) for length, scale in zip(lengths, scales, strict=True)]
    return [
        (2 + i, size, np.float32(1 / scales[i]) if scales[i] else np.float32(lengths[i]) / np.float32(size))
        for i, size in enumerate(sizes)
    ]


def _nearest(offset: float, t: Tracer, x: Node, output_size: Sequence[int] | None, *scales: Any) -> Node:
    for axis, size, step in _resized_axes(x, output_size, scales):
        if x.rank == 4 and not offset and size in (x.shape[axis], 2 * x.shape[axis]):
            step = np.float32(x.shape[axis] / size)  # At these sizes, PyTorch's kernel for images ignores the scale.
        x = resampling.pick(t, x, axis, np.floor((resampling.output_indices(size) + offset) * step))
    return x


def _interpolate(
    kernel: Filter,
    antialias: bool,
    t: Tracer,
    x: Node,
    output_size: Sequence[int] | None,
    align_corners: bool,
    *scales: Any,
) -> Node:
    for axis, size, step in _resized_axes(x, output_size, scales):
        if size == x.shape[axis] and (step == 1 or antialias or kernel is resampling.LINEAR):
            continue
        if align_corners:
            step = np.float32((x.shape[axis] - 1) / (size - 1) if size > 1 else 0)
        index = resampling.output_indices(size)
        # PyTorch's antialiasing samples at the centres of pixels even when it aligns the corners.
        coordinates = index * step if align_corners and not antialias else (index + 0.5) * step - 0.5
        stretch = max(float(step), 1) if antialias else 1
        x = resampling.interpolate(t, x, axis, coordinates, kernel, stretch, exclude_outside=antialias)
    return x


OPERATORS: dict[str, Callable[..., Any]] = {
    **{f"conv{axes}d": _conv for axes in (1, 2, 3)},
    **{f"conv_transpose{axes}d": _conv_transpose for axes in (1, 2, 3)},
    "convolution": _convolution,
    **{f"max_pool{axes}d": partial(_max_pool, axes) for axes in (1, 2, 3)},
    **{f"avg_pool{axes}d": partial(_average_pool, axes) for axes in (1, 2, 3)},
    "max_pool2d_with_indices": lambda t, *arguments: [_max_pool(2, t, *arguments)],
    "max_pool3d_with_indices": lambda t, *arguments: [_max_pool(3, t, *arguments)],
    "adaptive_avg_pool1d": _adaptive_pool,
    "adaptive_avg_pool2d": _adaptive_pool,
    "_adaptive_avg_pool2d": _adaptive_pool,
    **{f"upsample_nearest{axes}d": partial(_nearest, 0) for axes in (1, 2, 3)},
    **{f"_upsample_nearest_exact{axes}d": partial(_nearest, 0.5) for axes in (1, 2, 3)},
    "upsample_linear1d": partial(_interpolate, resampling.LINEAR, False),
    "upsample_bilinear2d": partial(_interpolate, resampling.LINEAR, False),
    "upsample_trilinear3d": partial(_interpolate, resampling.LINEAR, False),
    "upsample_bicubic2d": partial(_interpolate, resampling.cubic(-0.75), False),
    "_upsample_bilinear2d_aa": partial(_interpolate, resampling.LINEAR, True),
    "_upsample_bicubic2d_aa": partial(_interpolate, resampling.cubic(-0.5), True),
    "pixel_shuffle": lambda t, x, factor: resampling.depth_to_space(t, x, factor, channels_first=True),
    "pixel_unshuffle": lambda t, x, factor: resampling.space_to_depth(t, x, factor, channels_first=True),
}
