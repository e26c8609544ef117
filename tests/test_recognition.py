"""What only looks like a supported model must be refused, not compiled as one."""

import numpy as np
import pytest
import torch
from models import Decoder, Plain, imported, save_pt2, sequential, worst_error
from torch import nn
from torch.export import Dim

from mpkc.errors import InputError, UnsupportedError
from mpkc.ops.attention import Attention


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
    "sees its own chunk": (lambda: hiding(lambda q, k: (k > q) | (k // 1200 < q // 1200)), "nor a sliding window"),
    "keeps a sink beside its window": (
        lambda: hiding(lambda q, k: (k > q) | ((k <= q - 1500) & (k > 0))),
        "nor a sliding window",
    ),
    "has a window only when long": (
        lambda: hiding(lambda q, k: (k > q) | ((k <= q - 600) & (q.amax() > 1500))),
        "window changes with the length",
    ),
    "hides one pair": (lambda: hiding(lambda q, k: (k > q) | ((q == 1500) & (k == 700))), "700 is hidden.* 1500"),
    "biases by distance": (
        lambda: variant(masked=lambda self, s, q, k: Decoder.masked(self, s - 0.01 * (q - k), q, k)),
        "biased for",
    ),
    "masks too weakly": (lambda: variant(masked=lambda self, s, q, k: s - 5.0 * (k > q)), "isn't hidden from"),
    "caps its scores": (
        lambda: variant(masked=lambda self, s, q, k: Decoder.masked(self, s.tanh(), q, k)),
        r"aten\.tanh.*scaled products",
    ),
    "scales by the length": (
        lambda: variant(masked=lambda self, s, q, k: Decoder.masked(self, s / k.shape[0], q, k)),
        "changes with the batch or the length",
    ),
    "tiles its KV heads": (lambda: variant(for_each_head=lambda self, c: torch.cat([c, c], 1)), "read as it is stored"),
    "turns slower when long": (
        lambda: variant(angles=lambda self, p: Decoder.angles(self, p) / (1 + (p.amax() >= 1500))),
        "change with the total length",
    ),
    "turns queries alone": (
        lambda: variant(rotate=lambda self, x, a: Decoder.rotate(self, x, a) if x.shape[1] == 4 else x),
        "same rotary embedding",
    ),
    "pairs other dimensions": (
        lambda: variant(rotate=lambda self, x, a: x + torch.cat([x[..., 3:], x[..., :3]], -1)),
        "pair neighbours or halves",
    ),
    "turns each head its own way": (
        lambda: variant(rotate=lambda self, x, a: Decoder.rotate(self, x, a * torch.arange(x.shape[1])[:, None, None])),
        "differ between heads",
    ),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_lookalike_of_a_decoder_is_refused(name, tmp_path):
    make, message = LOOKALIKES[name]
    with pytest.raises(UnsupportedError, match=message):
        imported(save_pt2(make(), tmp_path), 2048)


@pytest.mark.parametrize(("window", "context", "found"), [(4, 12, 4), (50, 50, 0), (50, 51, 50), (4096, 4100, 4096)])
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


def change_a_view(self, x):
    y = x * 2
    y[:, :2].mul_(3)
    return y


NOT_ROW_WISE = {
    "mixes rows": (lambda self, x: x - x.mean(0), "broadcast one computed tensor"),
    "normalises columns": (lambda self, x: x * (x.square().mean(0, True) + 1e-5).rsqrt(), "broadcast one computed"),
    "knows its batch": (lambda self, x: x / x.shape[0], "depends on its free dimensions"),
    "knows its row": (lambda self, x: x + torch.arange(x.shape[0])[:, None], "differs from row to row"),
    "reorders columns": (lambda self, x: x.view(-1, 2, 4).transpose(1, 2).flatten(1), "cut, repeated or reordered"),
    "rounds to integers": (lambda self, x: x.long().float(), r"aten\.to"),
    "changes a view": (change_a_view, r"aten\.mul_.*in place"),
    "changes its input": (lambda self, x: x.relu_(), r"aten\.relu_.*in place"),
    "drops out": (lambda self, x: nn.functional.dropout(x), r"model\.eval\(\)"),
    "sorts": (
        lambda self, x: x.sort()[0].cosh(),
        r"aten\.sort\.default \(node 'sort'\), aten\.cosh\.default \(node 'cosh'\)",
    ),
}


@pytest.mark.parametrize("name", NOT_ROW_WISE)
def test_a_plain_graph_that_is_not_supported_is_refused(name, tmp_path):
    function, message = NOT_ROW_WISE[name]
    with pytest.raises(UnsupportedError, match=message):
        imported(save_pt2(Plain(function, 8), tmp_path))


def test_rows_may_have_several_dimensions_on_either_side(tmp_path):
    model = Plain(lambda self, x: self.linear(x.flatten(2)).unflatten(2, (2, 3)), linear=nn.Linear(20, 6))
    model.example = lambda: (torch.randn(2, 3, 4, 5),)
    model.free_sizes = lambda: (({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},),)
    assert [port.row_shape for port in imported(save_pt2(model, tmp_path)).ports] == [(4, 5), (2, 3)]


def test_a_free_width_must_be_given(tmp_path):
    model = Plain(lambda self, x: x.tanh(), 8)
    model.free_sizes = lambda: (({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},),)
    path = save_pt2(model, tmp_path)
    with pytest.raises(InputError, match="--dim") as refusal:
        imported(path)
    name = str(refusal.value).split("--dim ")[1].split("=")[0]
    assert imported(path, dims={name: 11}).ports[0].row_shape == (11,)
    with pytest.raises(InputError, match="free dimensions"):
        imported(save_pt2(sequential(nn.Linear(4, 4)), tmp_path), dims={"nothing": 3})
