"""The tasks at awkward sizes, against PyTorch."""

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from models import STEPS, TOLERANCE, Decoder, Plain, run_plain, save_pt2, sequential, worst_error
from torch import nn

import mpkc
from mpkc.errors import NotFiniteError


def normed(width, outputs, bias=True):
    return [nn.RMSNorm(width, 1e-5), nn.Linear(width, outputs, bias)]


@pytest.mark.parametrize(("max_batch", "dtype"), [(2, "fp16"), (4, "bf16"), (8, "fp16"), (16, "fp16")])
@pytest.mark.thorough(every=3)
def test_linears_of_any_size(max_batch, dtype, compile_model, tmp_path):
    # Depths of one block, of a chunk and a bit, and of more than one stage; tiles of one group and of many passes.
    layers = [nn.Linear(3, 1025), *normed(1025, 7), nn.Linear(7, 9002), *normed(9002, 30), nn.Linear(30, 17411)]
    centered = [nn.LayerNorm(210), nn.Linear(210, 4203), nn.LayerNorm(4203, bias=False), nn.Linear(4203, 300)]
    model = sequential(*layers, nn.Linear(17411, 20), nn.Linear(20, 2100), *normed(2100, 210), *centered)
    ours = mpkc.load(compile_model(save_pt2(model, tmp_path), tmp_path / "out", max_batch=max_batch, dtype=dtype))
    for rows in (1, max_batch + 1):
        x = torch.randn(rows, 3)
        assert worst_error(run_plain(ours, x), model(x)) < TOLERANCE[dtype]


@pytest.mark.thorough
def test_weights_larger_than_the_staging_area(compile_model, tmp_path):
    model = Plain(lambda self, x: self.a(x) + x @ self.b.weight, 4200, a=nn.Linear(4200, 4200), b=nn.Linear(4200, 4200))
    folder = compile_model(save_pt2(model, tmp_path), tmp_path / "out", max_batch=1, dtype="fp16")
    x = torch.randn(1, 4200)
    for weights in ({}, {"a.weight": model.a.weight, "b.weight": model.b.weight}):
        assert worst_error(run_plain(mpkc.load(folder, weights=weights), x), model(x)) < TOLERANCE["fp16"]


def test_sums_are_taken_in_float32(compile_model, tmp_path):
    model = sequential(nn.Linear(8192, 16, bias=False))
    weight = model.layers[0].weight.copy_(torch.rand(16, 8192).bfloat16())
    ours = mpkc.load(compile_model(save_pt2(model, tmp_path), tmp_path / "out"))
    x = torch.rand(3, 8192).bfloat16()
    np.testing.assert_allclose(run_plain(ours, x), x.double() @ weight.double().T, rtol=1.01 * 2**-8)


def test_a_large_input_and_gain_stay_finite_in_fp16(compile_model, tmp_path):
    model = Plain(lambda self, x: self.layers(x), 64, layers=nn.Sequential(*normed(64, 16)))
    model.layers[0].weight.mul_(40)
    ours = mpkc.load(compile_model(save_pt2(model, tmp_path), tmp_path / "out", dtype="fp16"))
    x = torch.randn(2, 64) * 1e4
    assert worst_error(run_plain(ours, x), model(x)) < TOLERANCE["fp16"]


def test_every_elementwise_function(compile_model, tmp_path):
    def functions(self, x):
        y = x.abs() + 0.5
        unary = [F.gelu, F.silu, F.leaky_relu, torch.exp, torch.sin, torch.cos, torch.tanh, torch.neg]
        picked = torch.where(((x > 0) & (x <= 1)) | ~(x >= -1) | (x == y), x, y)
        return [*(f(x) for f in unary), y.log(), y.rsqrt(), x / y, x**3, x.clamp(-1, 1), picked, 1 - x]

    model = Plain(functions, 300)
    ours = mpkc.load(compile_model(save_pt2(model, tmp_path), tmp_path / "out", dtype="fp16"))
    x = torch.randn(2, 300).half().float()
    x[0, 0] = torch.nan
    for (name, got), want in zip(ours.run(dict.fromkeys(ours.inputs, x)).items(), model(x), strict=True):
        np.testing.assert_allclose(got, want, 2e-3, 2e-3, err_msg=name)


@pytest.mark.parametrize(("dtype", "numpy_type"), [("bf16", ml_dtypes.bfloat16), ("fp16", np.float16)])
def test_rounding_is_to_nearest_even(dtype, numpy_type, compile_model, tmp_path):
    model = Plain(lambda self, x: -x.to(getattr(torch, np.dtype(numpy_type).name)), 1 << 16)
    ours = mpkc.load(compile_model(save_pt2(model, tmp_path), tmp_path / "out", dtype=dtype))
    with np.errstate(all="ignore"):
        every = np.arange(1 << 16, dtype=np.uint16).view(numpy_type).astype(np.float32)
        ties = every / 2 + np.roll(every, 1) / 2
        x = np.stack([every, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), every * 1.0003])
        np.testing.assert_array_equal(run_plain(ours, x), -x.astype(numpy_type).astype(np.float32))


DESIGNS = {
    "head of 256, tied": {"heads": 5, "kv_heads": 1, "head_dim": 256, "head_norm": True, "tied": True},
    "head of 6, no grouping": {"heads": 3, "kv_heads": 3, "head_dim": 6, "bias": True, "width": 33, "vocabulary": 7},
    "odd head, no rotation": {"heads": 2, "kv_heads": 1, "head_dim": 13, "rotary_dims": 0, "layer_norm": True},
    "19 heads a KV head": {"heads": 19, "kv_heads": 1, "head_dim": 24, "head_norm": True, "vocabulary": 1203},
    "partly rotated neighbours": {"heads": 6, "head_dim": 80, "rotary_dims": 20, "interleaved": True},
    "partly rotated halves": {"heads": 8, "kv_heads": 1, "head_dim": 144, "rotary_dims": 36, "head_norm": True},
}


@pytest.mark.parametrize("name", DESIGNS)
@pytest.mark.thorough(every=3)
def test_decoders_of_any_shape(name, compile_model, tmp_path):
    model = Decoder(**DESIGNS[name], layers=1)
    folder = compile_model(save_pt2(model, tmp_path), tmp_path / "out", max_context=150, dtype="fp16", workers=3)
    # The long one passes two page boundaries, and gives a warp a second tile.
    for shape in ((1, 150), (17, 3)):
        tokens = torch.randint(model.design.vocabulary, shape)
        for step_rows in (1, None):
            got = mpkc.load(folder, step_rows=step_rows, fill="nan").run({"input_ids": tokens})["logits"]
            assert worst_error(got, model.logits(tokens)) < TOLERANCE["fp16"]


@STEPS
def test_delays_first_contents_and_the_loaders_depth_change_no_bit(step_rows, decoder, decoder_folder):
    inputs = {"input_ids": torch.randint(101, (3, 70))}
    first = mpkc.load(decoder_folder, step_rows=step_rows, fill="zero").run(inputs)["logits"]
    assert worst_error(first, decoder.logits(inputs["input_ids"])) < TOLERANCE["fp16"]
    for seed, loads in ((1, 1), (2, 2), (3, 10)):
        ours = mpkc.load(decoder_folder, step_rows=step_rows, fill="nan", jitter_seed=seed, loads_in_flight=loads)
        assert ours.run(inputs)["logits"].tobytes() == first.tobytes()


def test_of_equal_logits_the_first_wins(decoder, decoder_folder):
    head = decoder.head.weight[:1].expand(101, -1) * (torch.arange(101) >= 60)[:, None]
    head = head * np.sign(decoder.logits([[5]])[0, 0, 0])
    assert mpkc.load(decoder_folder, weights={"head.weight": head}).generate([[5]], 1) == [[60]]


@pytest.mark.parametrize("value", [np.nan, np.inf])
@STEPS
def test_logits_that_are_not_finite_are_an_error(value, step_rows, decoder, decoder_folder):
    table = decoder.embedding.weight.clone()
    table[9, 3] = value
    ours = mpkc.load(decoder_folder, weights={"embedding.weight": table}, step_rows=step_rows)
    with pytest.raises(NotFiniteError, match="position 3"):
        ours.generate([[1, 2, 9, 4]], 2)
    # As in PyTorch, a value that is NaN also reaches the earlier rows of its step, whose weight for it is zero.
    with pytest.raises(NotFiniteError, match="position 1" if step_rows else "position 0"):
        ours.run({"input_ids": [[1, 2], [3, 9]]})
    # The same pages now hold NaN.
    assert (
        worst_error(ours.run({"input_ids": [[1, 2]] * 2})["logits"], decoder.logits([[1, 2]] * 2)) < TOLERANCE["fp16"]
    )
