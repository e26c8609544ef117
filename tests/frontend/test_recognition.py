"""Models are recognised by what they compute, and what only looks like a supported one is never compiled as one."""

import numpy as np
import pytest
import torch
from models import TOLERANCE, Decoder, Plain, imported, is_greedy, run_plain, save_pt2, sequential, worst_error
from torch import nn
from torch.export import Dim

import mpkc
from mpkc.errors import InputError, UnsupportedError
from mpkc.ops.attention import Attention
from mpkc.pipeline import EXACT_PASSES, GRAPH_PASSES, rewrite


def variant(**methods):
    return type("Variant", (Decoder,), methods)(layers=1)


def hiding(hidden):
    return variant(masked=lambda self, scores, query, key: scores.masked_fill(hidden(query, key), -torch.inf))


def agrees_with_pytorch(model, graph, length):
    tokens = np.random.default_rng(0).integers(101, size=length)
    return worst_error(graph.evaluate({"input_ids": tokens})["logits"], model.logits(tokens[None])[0]) < 1e-3


LOOKALIKES = {
    "sees one token ahead": (lambda: hiding(lambda q, k: k > q + 1), "isn't hidden from"),
    "sees a prefix both ways": (
        lambda: hiding(lambda q, k: (k > q) & (k > 3)),
        "position 1 isn't hidden from position 0",
    ),
    "has a shorter first chunk": (
        lambda: hiding(lambda q, k: (k > q) | ((k + 5) // 700 < (q + 5) // 700)),
        "nor a sliding window",
    ),
    "keeps a sink beside its window": (
        lambda: hiding(lambda q, k: (k > q) | ((k <= q - 1500) & (k > 0))),
        "nor a sliding window",
    ),
    "has a window only when long": (
        lambda: hiding(lambda q, k: (k > q) | ((k <= q - 600) & (q.amax() > 1500))),
        "window changes with the length",
    ),
    "hides one pair": (lambda: hiding(lambda q, k: (k > q) | ((q == 1500) & (k == 700))), "700 is hidden.* 1500"),
    "biases by the square of the distance": (
        lambda: variant(masked=lambda self, s, q, k: Decoder.masked(self, s - 0.01 * (q - k) ** 2, q, k)),
        "biased for",
    ),
    "masks too weakly": (lambda: variant(masked=lambda self, s, q, k: s - 5.0 * (k > q)), "isn't hidden from"),
    "caps its mask too": (
        lambda: variant(masked=lambda self, s, q, k: Decoder.masked(self, s, q, k).tanh()),
        "isn't hidden from",
    ),
    "scales by the length": (
        lambda: variant(masked=lambda self, s, q, k: Decoder.masked(self, s / k.shape[0], q, k)),
        "scale changes with the length",
    ),
    "tiles its KV heads": (lambda: variant(for_each_head=lambda self, c: torch.cat([c, c], 1)), "read as it is stored"),
    "turns slower when long": (
        lambda: variant(angles=lambda self, p: Decoder.angles(self, p) / (1 + (p.amax() >= 1500))),
        "change with the total length",
    ),
    "mixes tokens outside its attention": (
        lambda: variant(rotate=lambda self, x, a: x + x.cumsum(2)),
        "mixes rows",
    ),
}


def rotated_then(function):
    return variant(rotate=lambda self, x, angles: function(Decoder.rotate(self, x, angles), angles))


def with_logits(function):
    def forward(self, tokens, past):
        logits, *present = Decoder.forward(self, tokens, past)
        return function(logits), *present

    return variant(forward=forward)


SLOPES = torch.tensor([0.5, 0.1, 0.0, 0.03])[:, None, None]
UNUSUAL = {
    "caps its scores": lambda: variant(masked=lambda self, s, q, k: Decoder.masked(self, (s / 3).tanh() * 2, q, k)),
    "biases by distance": lambda: variant(masked=lambda self, s, q, k: Decoder.masked(self, s + SLOPES * k, q, k)),
    "turns queries alone": lambda: variant(
        rotate=lambda self, x, a: Decoder.rotate(self, x, a) if x.shape[1] == 4 else x
    ),
    "pairs other dimensions": lambda: variant(rotate=lambda self, x, a: x + x.roll(3, -1)),
    "turns each head its own way": lambda: variant(
        rotate=lambda self, x, a: Decoder.rotate(self, x, a * torch.arange(x.shape[1])[:, None, None])
    ),
    "normalises after turning": lambda: rotated_then(lambda x, _: nn.functional.layer_norm(x, [16])),
    "sharpens late positions": lambda: rotated_then(lambda x, a: (x * (2 + a[:, :1]).log()).tanh()),
    "gives log-probabilities": lambda: with_logits(lambda logits: logits.log_softmax(-1)),
    "cuts its vocabulary": lambda: with_logits(lambda logits: logits[..., :97]),
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_an_unusual_decoder_is_still_one(name, tmp_path):
    model = UNUSUAL[name]()
    graph = imported(save_pt2(model, tmp_path), 1100)
    for passes in (GRAPH_PASSES, EXACT_PASSES):
        assert agrees_with_pytorch(model, rewrite(graph, passes=passes), 1100 if "late" in name else 40)


@pytest.mark.parametrize("dtype", ["fp16", "fp32"])
@pytest.mark.thorough(every=2)
def test_unusual_pieces_run_in_decode_and_prefill_steps(dtype, compile_model, tmp_path):
    def masked(self, scores, query, key):
        return Decoder.masked(self, (scores / 3).tanh() * 2 + SLOPES * key, query, key)

    def rotate(self, x, angles):
        turned = Decoder.rotate(self, x, angles)
        return nn.functional.layer_norm(turned, [16]) if dtype == "fp16" else turned

    methods = {"masked": masked, "rotate": rotate, "forward": type(UNUSUAL["gives log-probabilities"]()).forward}
    model = type("Variant", (Decoder,), methods)(layers=1, layer_norm=True, head_norm=True, bias=True, window=70)
    folder = compile_model(save_pt2(model, tmp_path), tmp_path / "out", max_context=140, max_batch=2, dtype=dtype)
    tokens = torch.randint(101, (2, 140))
    for step_rows in (1, None):
        ours = mpkc.load(folder, step_rows=step_rows, fill="nan", jitter_seed=1)
        got, want = ours.run({"input_ids": tokens})["logits"], model.logits(tokens)
        np.testing.assert_allclose(got, want, atol=0.02 if dtype == "fp16" else 5e-5)
        assert all(
            is_greedy(model, prompt, new) for prompt in tokens[:, :9].tolist() for new in ours.generate([prompt], 3)
        )


@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_lookalike_of_a_decoder_is_refused(name, tmp_path):
    make, message = LOOKALIKES[name]
    with pytest.raises(UnsupportedError, match=message):
        imported(save_pt2(make(), tmp_path), 2048)


@pytest.mark.parametrize(("window", "context", "found"), [(4, 12, 4), (50, 50, 0), (50, 51, 50), (4096, 4100, 4096)])
@pytest.mark.thorough(every=2)
def test_a_window_is_found_wherever_the_context_fills_it(window, context, found, tmp_path):
    model = Decoder(layers=1, window=window)
    graph = imported(save_pt2(model, tmp_path), context)
    assert [operator.window for operator in graph.operators if isinstance(operator, Attention)] == [found]
    assert agrees_with_pytorch(model, graph, min(context, 100))


def test_a_stored_table_of_angles_limits_the_context(tmp_path):
    model = variant(angles=lambda self, positions: self.table[positions])
    model.register_buffer("table", torch.rand(37, 8) * 6)
    path = save_pt2(model, tmp_path)
    graph = imported(path)
    assert graph.max_context == 37
    assert agrees_with_pytorch(model, graph, 37)
    with pytest.raises(UnsupportedError, match=r"index 37 is out of bounds.*--max-context"):
        imported(path, 38)


@pytest.mark.parametrize("context", [1, 2, 1100])
def test_rotary_angles_are_right_at_every_position(context, decoder, decoder_file):
    assert agrees_with_pytorch(decoder, imported(decoder_file, context), context)


def test_a_cache_of_fixed_length_is_refused(tmp_path):
    with pytest.raises(UnsupportedError, match=r"fixed length.*dynamic_shapes"):
        imported(save_pt2(variant(free_sizes=lambda self: None), tmp_path))


def test_a_cache_that_is_not_passed_on_is_refused(tmp_path):
    def forward(self, tokens, past):
        logits, keys, values = Decoder.forward(self, tokens, past)
        return logits, keys, values * 2

    with pytest.raises(UnsupportedError, match="leave the model whole"):
        imported(save_pt2(variant(forward=forward), tmp_path))


def change_what_may_be_a_copy(self, x):
    y = x * 2
    y.reshape(-1).mul_(3)
    return y


NOT_ROW_WISE = {
    "mixes rows": (lambda self, x: x - x.mean(0), "give --dim.*mixes rows"),
    "normalises columns": (lambda self, x: x * (x.square().mean(0, True) + 1e-5).rsqrt(), "mixes rows"),
    "knows its batch": (lambda self, x: x / x.shape[0], "depends on its free dimensions"),
    "knows its row": (lambda self, x: x + torch.arange(x.shape[0])[:, None], "differs from row to row"),
    "changes its input": (lambda self, x: x.relu_(), r"aten\.relu_.*in place"),
    "may change a copy": (change_what_may_be_a_copy, r"aten\.mul_.*may have been a copy"),
    "drops out": (lambda self, x: nn.functional.dropout(x), r"model\.eval\(\)"),
    "unknown": (lambda self, x: x.i0().lgamma(), r"aten\.i0\.default \(node 'i0'\), aten\.lgamma.*decomp"),
}


@pytest.mark.parametrize("name", NOT_ROW_WISE)
def test_a_graph_that_is_not_of_rows_is_not_taken_for_one(name, tmp_path):
    function, message = NOT_ROW_WISE[name]
    with pytest.raises(UnsupportedError, match=message):
        imported(save_pt2(Plain(function, 8), tmp_path))


@pytest.mark.parametrize("dtype", ["fp16", "fp32"])
def test_any_work_within_a_row_takes_any_rows(dtype, compile_model, tmp_path):
    def function(self, x):
        y = self.linear(x)
        y[:, :2].mul_(3)
        gate, value = y.view(-1, 2, 3, 4).transpose(2, 3).unbind(1)
        return torch.cat([(gate.softmax(1) @ value.mT).flatten(1), self.norm(y), x.amax(1, True)], 1)

    model = Plain(function, 11, linear=nn.Linear(11, 24), norm=nn.LayerNorm(24))
    ours = mpkc.load(compile_model(save_pt2(model, tmp_path), tmp_path / "out", dtype=dtype))
    for x in (torch.randn(1, 11), torch.randn(37, 11)):
        got = run_plain(ours, x)
        assert worst_error(got, model(x)) < (TOLERANCE["fp16"] if dtype == "fp16" else 1e-5)


def test_rows_may_have_several_dimensions_on_either_side(tmp_path):
    model = Plain(lambda self, x: self.linear(x.flatten(2)).unflatten(2, (2, 3)), linear=nn.Linear(20, 6))
    model.example = lambda: (torch.randn(2, 3, 4, 5),)
    model.free_sizes = lambda: (({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},),)
    assert [port.row_shape for port in imported(save_pt2(model, tmp_path)).ports] == [(4, 5), (2, 3)]


def test_a_free_width_must_be_given(tmp_path):
    model = Plain(lambda self, x: x.tanh(), 8)
    model.free_sizes = lambda: (({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},),)
    path = save_pt2(model, tmp_path)
    with pytest.raises(UnsupportedError, match="--dim") as refusal:
        imported(path)
    name = str(refusal.value).split("--dim ")[2].split("=")[0]
    assert imported(path, dims={name: 11}).ports[0].row_shape == (11,)
    with pytest.raises(InputError, match="free dimensions"):
        imported(save_pt2(sequential(nn.Linear(4, 4)), tmp_path), dims={"nothing": 3})
