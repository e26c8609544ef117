"""Lowers ONNX's convolutions, pools and resizes. Where the standard leaves room, they follow ONNX Runtime."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mpkc.frontend.lowering import resampling, windows
from mpkc.frontend.lowering.windows import Window
from mpkc.frontend.onnx.attributes import require_one_of
from mpkc.frontend.trace.node import Node
from mpkc.frontend.trace.tracer import Tracer, axis_of
from mpkc.support.arrays import Array

# ONNX Runtime takes a coordinate that is this close to halfway between two elements for a tie.
TIE_TOLERANCE = 1e-6
CROP = "tf_crop_and_resize"


def _explicit_window(
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    ceil_mode: int = 0,
) -> Window:
    """Returns the window without the padding that `auto_pad` derives from the input's shape."""
    require_one_of("auto_pad", auto_pad or "NOTSET", ["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])
    ones = [1] * len(kernel_shape)
    if not pads or auto_pad not in ("NOTSET", ""):
        pads = [0] * 2 * len(ones)
    return Window(kernel_shape, strides or ones, dilations or ones, pads, bool(ceil_mode))


def _window(x: Node, auto_pad: str = "NOTSET", **attributes: Any) -> Window:
    window = _explicit_window(auto_pad=auto_pad, **attributes)
    return window.keeping_size(x, auto_pad == "SAME_UPPER") if auto_pad.startswith("SAME") else window


def _conv(t: Tracer, x: Node, weight: Node, bias: Node | None = None, *, group: int = 1, **attributes: Any) -> Node:
    attributes["kernel_shape"] = weight.shape[2:]
    return windows.convolve(t, x, weight, bias, _window(x, **attributes), group)


def _conv_transpose(
    t: Tracer,
    x: Node,
    weight: Node,
    bias: Node | None = None,
    *,
    group: int = 1,
    auto_pad: str = "NOTSET",
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    **attributes: Any,
) -> Node:
    attributes["kernel_shape"] = weight.shape[2:]
    window = _explicit_window(auto_pad=auto_pad, **attributes)
    count = len(window.sizes)
    output_padding = output_padding or [0] * count
    # Some exporters include the batch and the channels in `output_shape`.
    lengths = list(output_shape[-count:])
    if lengths or auto_pad.startswith("SAME"):
        wanted = lengths or [length * stride for length, stride in zip(x.shape[2:], window.strides, strict=True)]
        uncut = window._replace(pads=[0] * 2 * count).transposed_lengths(x, output_padding)
        totals = [max(length - target, 0) for length, target in zip(uncut, wanted, strict=True)]
        window = window.padded_by(totals, more_after=auto_pad == "SAME_UPPER")
    lengths = lengths or window.transposed_lengths(x, output_padding)
    return windows.convolve_transposed(t, x, weight, bias, window, group, lengths)


def _max_pool(t: Tracer, x: Node, *, storage_order: int = 0, **attributes: Any) -> Node:
    """`storage_order` only affects the second output, which is refused if anything reads it."""
    return windows.max_pool(t, x, _window(x, **attributes))


def _average_pool(t: Tracer, x: Node, *, count_include_pad: int = 0, **attributes: Any) -> Node:
    return windows.average_pool(t, x, _window(x, **attributes), bool(count_include_pad))


def _local_response_norm(
    t: Tracer, x: Node, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Node:
    neighbours = np.arange(x.shape[1]) + np.arange(size)[:, None] - (size - 1) // 2
    exists = (neighbours >= 0) & (neighbours < x.shape[1])
    squares = resampling.sum_taps(t, t.apply("mul", x, x), 1, neighbours, exists)
    divisor = t.apply("add", t.apply("mul", squares, alpha / size), bias)
    return t.apply("mul", x, t.apply("pow", divisor, -beta))


def _coordinates(mode: str, length: int, resized: int, scale: np.float32, region: Array) -> Array:
    """Returns where each output lies in the input. The order of the float32 operations decides the ties."""
    index = resampling.output_indices(resized)
    start, end = region
    match mode:
        case "asymmetric":
            return index / scale
        case "tf_half_pixel_for_nn":
            return (index + 0.5) / scale
        case "pytorch_half_pixel" | "align_corners" if resized == 1:
            return index
        case "half_pixel" | "pytorch_half_pixel":
            return (index + 0.5) / scale - 0.5
        case "half_pixel_symmetric":
            offset = np.float32(length / 2) * (1 - np.float32(resized) / (scale * np.float32(length)))
            return np.asarray(offset + (index.astype(np.float64) + 0.5) / scale - 0.5, np.float32)
        case "align_corners":
            return np.asarray(index * (length - 1) / (resized - 1))
        case "tf_crop_and_resize" if resized == 1:
            return np.full(1, 0.5 * (start + end) * (length - 1), np.float32)
        case "tf_crop_and_resize":
            return np.asarray(start * (length - 1) + index * (end - start) * (length - 1) / (resized - 1))
    raise ValueError(f"its attribute 'coordinate_transformation_mode' is {mode!r}, which mpkc doesn't know")


def _nearest(coordinates: Array, mode: str) -> Array:
    require_one_of("nearest_mode", mode, ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
    rounded = np.floor(coordinates) if mode.endswith("floor") else np.ceil(coordinates)
    is_tie = np.abs(coordinates - np.floor(coordinates) - 0.5) <= TIE_TOLERANCE
    return np.where(is_tie, rounded, np.round(coordinates)) if mode.startswith("round") else rounded


def _targets(
    t: Tracer, lengths: Sequence[int], scales: Node | None, sizes: Node | None, policy: str
) -> tuple[Array, Array]:
    """Returns the new length and the scale of each resized axis. An empty tensor stands for an input left out."""
    require_one_of("keep_aspect_ratio_policy", policy, ["stretch", "not_larger", "not_smaller"])
    given = [node for node in (scales, sizes) if node and node.size]
    if len(given) != 1 or given[0].size != len(lengths):
        raise ValueError(f"it needs either 'scales' or 'sizes', with one value for each of {len(lengths)} axes")
    old = np.array(lengths, np.float32)
    values = t.dense(given[0]).reshape(-1)
    if given[0] is scales:
        if not np.all(np.isfinite(values) & (values > 0)):
            raise ValueError(f"its scales {values.tolist()} must be positive")
        return np.floor(old * values.astype(np.float32)), values.astype(np.float32)
    ratios = np.divide(values.astype(np.float32), old, out=np.ones_like(old), where=old > 0)
    if policy == "stretch":
        return values, ratios
    ratios[:] = ratios.min() if policy == "not_larger" else ratios.max()
    return np.floor((old * ratios).astype(np.float64) + 0.5), ratios


def _resize(
    t: Tracer,
    x: Node,
    roi: Node | None = None,
    scales: Node | None = None,
    sizes: Node | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    antialias: int = 0,
    axes: Sequence[int] = (),
    keep_aspect_ratio_policy: str = "stretch",
    opset: int,
) -> Node:
    if opset < 11:  # The scales were then the second input.
        return _upsample(t, x, roi, mode=mode)
    require_one_of("mode", mode, ["nearest", "linear", "cubic"])
    axes = [axis_of(axis, x.rank) for axis in axes or range(x.rank)]
    old_lengths = [x.shape[axis] for axis in axes]
    lengths, ratios = _targets(t, old_lengths, scales, sizes, keep_aspect_ratio_policy)
    crops = coordinate_transformation_mode == CROP
    if not crops and np.array_equal(lengths, old_lengths):
        return x
    regions = np.array([[0, 1]] * len(axes), np.float32)
    if crops and roi and roi.size:
        regions = t.dense(roi).astype(np.float32).reshape(2, len(axes)).T
    kernel = resampling.cubic(cubic_coeff_a) if mode == "cubic" else resampling.LINEAR
    outside = []
    for axis, length, scale, region in zip(axes, map(int, lengths), ratios, regions, strict=True):
        is_unchanged = length == x.shape[axis] if antialias else scale == 1
        if is_unchanged and tuple(region) == (0, 1):
            continue
        coordinates = _coordinates(coordinate_transformation_mode, x.shape[axis], length, scale, region)
        outside.append(resampling.along(t, (coordinates < 0) | (coordinates > x.shape[axis] - 1), x, axis))
        if mode == "nearest":
            x = resampling.pick(t, x, axis, _nearest(coordinates, nearest_mode))
        else:
            stretch = max(1 / float(scale), 1) if antialias else 1
            x = resampling.interpolate(t, x, axis, coordinates, kernel, stretch, bool(exclude_outside))
    for is_outside in outside if crops else ():
        x = t.apply("where", is_outside, t.cast(t.literal(extrapolation_value), x.kind), x)
    return x


def _upsample(t: Tracer, x: Node, scales: Node | list[float] | None, *, mode: str = "nearest") -> Node:
    """This is also the Resize of opset 10, where the nearest element along a shrinking axis is the one after."""
    require_one_of("mode", mode, ["nearest", "linear"])
    lengths, ratios = _targets(t, x.shape, t.literal(scales) if isinstance(scales, list) else scales, None, "stretch")
    if np.array_equal(lengths, x.shape):
        return x
    for axis, (length, scale) in enumerate(zip(map(int, lengths), ratios, strict=True)):
        coordinates = resampling.output_indices(length) / scale
        if mode == "nearest":
            x = resampling.pick(t, x, axis, np.ceil(coordinates) if scale < 1 else np.floor(coordinates))
        elif scale != 1:
            x = resampling.interpolate(t, x, axis, coordinates, resampling.LINEAR)
    return x


def _block_move(move: Callable[[Tracer, Node, int, bool], Node]) -> Callable[..., Node]:
    def lower(t: Tracer, x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
        require_one_of("mode", mode, ["DCR", "CRD"])
        return move(t, x, blocksize, mode == "CRD")

    return lower


OPERATORS: dict[str, Callable[..., Node]] = {
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "GlobalAveragePool": lambda t, x: t.reduce("mean", x, range(2, x.rank)),
    "GlobalMaxPool": lambda t, x: t.reduce("max", x, range(2, x.rank)),
    "LRN": _local_response_norm,
    "Resize": _resize,
    "Upsample": _upsample,
    "DepthToSpace": _block_move(resampling.depth_to_space),
    "SpaceToDepth": _block_move(resampling.space_to_depth),
}
