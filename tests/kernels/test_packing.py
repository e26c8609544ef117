"""Weights in 12 bits lose nothing, so every result has the bits that plain weights give."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch
from models import TOLERANCE, Decoder, imported, random_tokens, randomise, run_plain, save_pt2, sequential, worst_error
from sparse_models import Experts, block
from torch import nn

import mpkc
from mpkc import _runtime
from mpkc.artifact.summary import summarise
from mpkc.ir.choices import Choices
from mpkc.pipeline import make_plan
from mpkc.target import ARCHITECTURES, Target

EVERY = np.arange(1 << 16, dtype=np.uint16)


def bell(rng, *shape):
    return (0.02 * rng.standard_normal(shape)).astype(ml_dtypes.bfloat16).view(np.uint16)


def as_escapes(rng, patterns):
    """Each unit of bell-shaped weights gets six of the patterns, at random places."""
    units = bell(rng, -(-len(patterns) // 6), 1024)
    places = rng.permuted(np.broadcast_to(np.arange(1024), units.shape), axis=1)[:, :6]
    np.put_along_axis(units, places, np.resize(patterns, places.shape), 1)
    return units.reshape(-1, 128)


@pytest.mark.parametrize("where", ["in the window", "in the list", "in a spill"])
def test_every_bit_pattern_comes_back(where):
    rng = np.random.default_rng(0)
    bits = {
        "in the window": lambda: EVERY.reshape(-1, 128),
        "in the list": lambda: as_escapes(rng, EVERY),
        "in a spill": lambda: rng.permutation(EVERY).reshape(-1, 128),
    }[where]()
    widened, escapes = _runtime.pack_and_decode(bits)
    assert np.array_equal(widened, bits)
    typical = np.median(escapes)
    assert where == ("in the window" if typical == 0 else "in the list" if typical <= 7 else "in a spill")


def test_matrices_of_any_shape_and_sparsity_come_back():
    rng = np.random.default_rng(1)
    for rows, columns in rng.integers(1, 300, size=(100, 2)):
        bits = bell(rng, rows, columns) * (rng.random((rows, columns)) >= rng.choice([0, 0.005, 0.5, 1]))
        assert np.array_equal(_runtime.pack_and_decode(bits)[0], bits)


def test_the_kernel_reads_every_finite_value_exactly(compile_model, tmp_path):
    rng, finite = np.random.default_rng(2), EVERY[EVERY & 0x7F80 != 0x7F80]
    orders = [np.resize(order, (512, 128)) for order in (finite, rng.permutation(finite))]
    weight = np.concatenate([*orders, as_escapes(rng, finite[::100])]).view(ml_dtypes.bfloat16).astype(np.float32)
    path = save_pt2(sequential(nn.Linear(128, len(weight), bias=False)), tmp_path)
    folder = compile_model(path, tmp_path / "out", weights="packed")
    assert summarise(folder / "graph.bin")["packed_bytes"] == weight.size // 1024 * 1552
    ours = mpkc.load(folder, weights={"layers.0.weight": weight})
    got = run_plain(ours, np.eye(128, dtype=np.float32))
    assert np.array_equal(got.T, weight)


class Mixed(Decoder):
    """Its depths end within a unit, and one spans two pages. It has experts, a tied head, and a pruned matrix."""

    def __init__(self):
        super().__init__(width=232, hidden=1100, heads=4, head_dim=32, vocabulary=304, tied=True, bias=True)
        self.layers[1].experts = Experts(4, 2, hidden=1000, width=232)
        randomise(self)
        self.layers[1].experts.router.bias[[0, 3]] += 20
        self.layers[0].out.weight[:, ::2] = 0
        self.layers[0].up.weight[8:16, :64] *= 1e-9  # one spill

    def mlp(self, layer, x):
        return layer.experts(x) if layer is self.layers[1] else super().mlp(layer, x)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    model = Mixed()
    return model, save_pt2(model, tmp_path_factory.mktemp("mixed"))


def test_decode_and_prefill_steps_give_the_plain_bits_in_less_memory(mixed, compile_model, tmp_path):
    (model, path), batches = mixed, [random_tokens(1, 1), random_tokens(2, 1), random_tokens(1, 19)]
    results, sizes = [], []
    for weights in ("plain", "packed"):
        ours = mpkc.load(compile_model(path, tmp_path / weights, weights=weights, max_context=20, max_batch=2))
        results.append([ours.run({"input_ids": tokens})["logits"] for tokens in batches])
        sizes.append(ours.device_bytes)
    for tokens, plain, packed in zip(batches, *results, strict=True):
        assert worst_error(packed, model.logits(tokens)) < TOLERANCE["bf16"]
        assert np.array_equal(plain, packed)
    weight_bytes = [summarise(tmp_path / name / "graph.bin")["weight_bytes"] for name in ("plain", "packed")]
    assert weight_bytes[1] < 0.85 * weight_bytes[0]
    assert sizes[0] - sizes[1] > 0.99 * (weight_bytes[0] - weight_bytes[1]) - 4096


@pytest.mark.thorough
def test_experts_of_less_than_a_page(compile_model, tmp_path):
    model, x = block(hidden=250), torch.randn(5, 48)
    model.experts.router.bias[[0, 3]] += 20
    folder = compile_model(save_pt2(model, tmp_path), tmp_path / "out", weights="packed")
    assert summarise(folder / "graph.bin")["packed_bytes"] == 5 * 6 * 2 * 1552
    ours = mpkc.load(folder)
    for rows in (x, x[:1]):
        assert worst_error(run_plain(ours, rows), model(rows)) < TOLERANCE["bf16"]


def plain_matrices(graph, dtype="bf16", **choices):
    plan = make_plan(graph, Target("host", 2), dtype, 1, choices=Choices(**choices))
    matrices = [constant for constant in plan.graph.constants() if constant.kind == "matrix"]
    return {matrix.pieces[0].weight.name for matrix in matrices if not matrix.packed}, len(matrices)


def test_what_would_not_gain_stays_plain(mixed, decoder_file, caplog, monkeypatch):
    graph, narrow = imported(mixed[1], 8), imported(decoder_file, 8)
    # Half of the router's one group is padding, and so zeros.
    assert plain_matrices(graph, weights="packed")[0] == {"layers.0.out.weight", "layers.1.experts.router.weight"}
    # A card with a small L2 and a slow memory bus gains from packing even these matrices.
    monkeypatch.setitem(ARCHITECTURES, "host", replace(ARCHITECTURES["host"], l2_megabytes=1, terabytes_a_second=0.02))
    assert "layers.1.experts.down" in (names := plain_matrices(graph)[0]) and len(names) == 3
    monkeypatch.undo()
    for names, count in (
        plain_matrices(narrow, weights="packed"),
        plain_matrices(graph),
        plain_matrices(graph, "fp16", weights="packed"),
    ):
        assert len(names) == count
    assert "only bf16 can be packed" in caplog.text


def test_by_default_a_large_head_is_packed_and_small_layers_are_not(tmp_path):
    model = Decoder(layers=1, width=256, vocabulary=110_000, tied=True)
    path, options = (
        save_pt2(model, tmp_path),
        {"build": False, "random_weights": True, "max_batch": 1, "max_context": 8},
    )
    for weights, packed in ((None, 110_000 // 8 * 2 * 1552), ("plain", 0)):
        folder = mpkc.compile(path, tmp_path / "out", arch="host", weights=weights, **options)
        assert summarise(folder / "graph.bin")["packed_bytes"] == packed
