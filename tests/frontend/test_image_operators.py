"""Resizes, transposed convolutions and pools, with drawn attributes, against ONNX Runtime and PyTorch."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from models import fixed, run_plain, save_onnx, save_pt2, traced
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import mpkc
from mpkc.frontend.onnx.importer import import_onnx
from mpkc.frontend.torch.pt2 import import_pt2

DRAWS = 60
COORDINATE_MODES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def compare(rng, tmp_path):
    """Runs one node on a random input, followed by the stored inputs. None stands for one that is left out."""

    def check(operator, opset, shape, *stored, **attributes):
        names = ["" if array is None else f"stored{i}" for i, array in enumerate(stored)]
        tensors = [numpy_helper.from_array(array, name) for array, name in zip(stored, names, strict=True) if name]
        graph = helper.make_graph(
            [helper.make_node(operator, ["x", *names], ["y"], **attributes)],
            "graph",
            [helper.make_tensor_value_info("x", TensorProto.FLOAT, list(map(int, shape)))],
            [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
            tensors,
        )
        model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", opset)])
        onnx.save(model, path := tmp_path / "model.onnx")
        x = rng.standard_normal(shape, np.float32)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        (want,) = onnxruntime.InferenceSession(path, options).run(None, {"x": x})
        case = f"{shape} {attributes} {[array for array in stored if np.size(array) < 9]}"
        np.testing.assert_allclose(traced(import_onnx(path), x)[0], want, 1e-4, 1e-4, err_msg=case, strict=True)

    return check


def draw(rng, low, high, count):
    return rng.integers(low, high + 1, count).tolist()


@pytest.mark.parametrize("coordinates", [*COORDINATE_MODES, "tf_half_pixel_for_nn", "tf_crop_and_resize"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize(mode, coordinates, rng, compare):
    for _ in range(DRAWS):
        attributes = {"mode": mode, "coordinate_transformation_mode": coordinates, "axes": [2, 3]}
        roi = scales = sizes = None
        if mode == "nearest":
            attributes["nearest_mode"] = rng.choice(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
        else:
            attributes["antialias"] = rng.integers(2 if coordinates in COORDINATE_MODES else 1)
            may_exclude = coordinates in COORDINATE_MODES and (attributes["antialias"] or mode == "cubic")
            attributes["exclude_outside"] = rng.integers(2 if may_exclude else 1)
            attributes["cubic_coeff_a"] = rng.choice([-0.5, -0.75])
        shape = [1, 2, *draw(rng, 3, 14, 2)]
        if coordinates == "tf_crop_and_resize":
            roi = np.float32([*rng.uniform(-0.2, 0.4, 2), *rng.uniform(0.6, 1.2, 2)])
            attributes["extrapolation_value"] = 5.0
            # ONNX Runtime ignores the region of an axis whose length stays, and the standard doesn't.
            sizes = np.int64(shape[2:]) + rng.choice([-2, 1, 5], 2)
        elif rng.integers(2):
            scales = np.float32(rng.choice([0.4, 0.5, 0.7, 1, 1.05, 1.5, 2, 3], 2))
        else:
            sizes = np.int64(draw(rng, 3, 20, 2))
            attributes["keep_aspect_ratio_policy"] = rng.choice(["stretch", "not_larger", "not_smaller"])
        compare("Resize", 19, shape, roi, scales, sizes, **attributes)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_the_resizes_of_old_opsets(mode, rng, compare):
    for _ in range(DRAWS // 3):
        shape = [1, 2, *draw(rng, 3, 9, 2)]
        scales = np.float32([1, 1, *rng.choice([1, 1.5, 2, 3], 2)])
        compare("Upsample", 7, shape, mode=mode, scales=scales.tolist())
        compare("Upsample", 9, shape, scales, mode=mode)
        compare("Resize", 10, shape, scales * np.float32([1, 1, 0.6, 0.4]), mode=mode)
        compare("Resize", 11, shape, np.float32([]), np.float32([]), np.int64([1, 2, 1, 7]), mode=mode)


@pytest.mark.parametrize("padding", ["pads", "output_shape", "VALID", "SAME_UPPER", "SAME_LOWER"])
def test_conv_transpose(padding, rng, compare):
    for _ in range(DRAWS):
        rank, groups = draw(rng, 1, 3, 2)
        pixels, kernel, strides, dilations = (draw(rng, low, 3 + low // 3, rank) for low in (3, 1, 1, 1))
        attributes = {"group": groups, "strides": strides, "dilations": dilations}
        attributes["output_padding"] = rng.integers(strides).tolist()
        if padding == "pads":
            attributes["pads"] = draw(rng, 0, 1, 2 * rank)
        elif padding == "output_shape":
            uncut = (np.array(pixels) - 1) * strides + (np.array(kernel) - 1) * dilations + 1
            attributes["output_shape"] = (uncut - draw(rng, 0, 2, rank)).tolist()
        else:
            attributes["auto_pad"] = padding
        weight = rng.standard_normal([2 * groups, 3, *kernel], np.float32)
        bias = rng.standard_normal(3 * groups, np.float32)
        compare("ConvTranspose", 11, [2, 2 * groups, *pixels], weight, bias, **attributes)


@pytest.mark.parametrize("padding", ["pads", "VALID", "SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("operator", ["MaxPool", "AveragePool"])
def test_pools(operator, padding, rng, compare):
    for _ in range(DRAWS):
        rank = rng.integers(1, 4)
        kernel = draw(rng, 2, 3, rank)
        attributes = {"kernel_shape": kernel, "strides": draw(rng, 1, 3, rank), "ceil_mode": rng.integers(2)}
        if padding == "pads":
            attributes |= {"pads": draw(rng, 0, 1, 2 * rank), "dilations": draw(rng, 1, 2, rank)}
        else:
            attributes |= {"auto_pad": padding, "strides": np.minimum(attributes["strides"], kernel).tolist()}
        if operator == "AveragePool":
            attributes["count_include_pad"] = rng.integers(2)
        compare(operator, 22, [1, 2, *draw(rng, 5, 9, rank)], **attributes)


def test_local_response_norm_and_block_moves(compare):
    for size in (1, 3, 5, 9):
        compare("LRN", 7, [2, 6, 3, 2], size=size, alpha=0.7, beta=0.6, bias=1.5)
    for mode in ("DCR", "CRD"):
        compare("DepthToSpace", 13, [2, 18, 2, 4], blocksize=3, mode=mode)
    compare("SpaceToDepth", 13, [2, 3, 4, 6], blocksize=2)


@pytest.mark.parametrize("decompose", [False, True])
def test_aten_image_operators_match_pytorch(decompose, tmp_path):
    def everything(self, x):
        line, volume, weight = x[:, :, 0], x[:, None], x.reshape(4, -1)[:, :18].reshape(4, 3, 2, 3)
        results = [
            F.conv_transpose1d(line[0], weight[:, :, 0], stride=2, padding=1),
            F.conv_transpose2d(x, weight, x[0, 0, 0, :6], (2, 3), (0, 1), (1, 2), groups=2, dilation=(2, 1)),
            F.conv_transpose3d(volume, weight[None, :2], stride=2),
            F.max_pool2d(x, 2, ceil_mode=True),
            F.max_pool2d(x, 2, 3, 1, ceil_mode=True),
            F.max_pool3d(volume, 2, ceil_mode=True),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.avg_pool2d(x, 3, 3, 1, ceil_mode=True, count_include_pad=False),
            F.avg_pool2d(x, 2, divisor_override=3),
            F.local_response_norm(x, 2, alpha=0.5),
            F.pixel_shuffle(x, 2),
            F.pixel_unshuffle(x[0, :, :, :6], 2),
            F.interpolate(line, scale_factor=1.7, mode="linear"),
            F.interpolate(volume, (3, 9, 4), mode="trilinear", align_corners=True),
        ]
        targets = [{"size": (13, 2)}, {"size": (6, 5)}, {"scale_factor": (2, 0.6)}, {"scale_factor": (1.1, 2.1)}]
        for target in targets[: 3 if decompose else None]:
            results += [F.interpolate(x, mode=mode, **target) for mode in ("nearest", "nearest-exact")]
            for mode in ("bilinear", "bicubic"):
                for antialias in (False, True):
                    results.append(F.interpolate(x, mode=mode, antialias=antialias, **target))
                    results.append(F.interpolate(x, mode=mode, antialias=antialias, align_corners=True, **target))
        return results[:20] if decompose else results

    x = torch.randn(2, 4, 6, 7)
    model = fixed(everything, x)
    program = import_pt2(save_pt2(model, tmp_path, decompose))
    for name, got, want in zip(program.output_names, traced(program, x.numpy()), model(x), strict=True):
        np.testing.assert_allclose(got, want.numpy(), 1e-4, 1e-4, err_msg=name, strict=True)


@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-4), ("fp16", 2e-2)])
def test_a_u_net_compiles(dtype, tolerance, compile_model, tmp_path):
    def u_net(self, x):
        skip = self.down(x).relu()
        low = F.max_pool2d(skip, 3, 2, ceil_mode=True)
        paths = [skip, self.up(low), F.interpolate(low, scale_factor=2), F.interpolate(low, (8, 8), mode="bilinear")]
        enlarged = F.pixel_shuffle(self.last(torch.cat(paths, 1)), 2)
        return F.interpolate(enlarged, (7, 9), mode="bicubic", antialias=True)

    x = torch.randn(1, 3, 8, 8)
    layers = {
        "down": nn.Conv2d(3, 8, 3, padding=1),
        "up": nn.ConvTranspose2d(8, 8, 4, 2, 1),
        "last": nn.Conv2d(32, 4, 1),
    }
    model = fixed(u_net, x, **layers)
    with mpkc.load(compile_model(save_onnx(model, tmp_path), tmp_path / "out", dtype=dtype)) as compiled:
        got = run_plain(compiled, x.numpy())
    want = model(x).numpy()
    np.testing.assert_allclose(got, want, 0, tolerance * np.abs(want).max())
