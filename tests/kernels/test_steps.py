"""Steps of every size: any cut of a prompt, mixed steps, large batches, and each method of the prefill matmul."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from models import (
    TOLERANCE,
    Decoder,
    assert_all_greedy,
    fixed,
    imported,
    random_tokens,
    run_plain,
    save_pt2,
    save_tuning,
    sequential,
    serve_all,
    worst_error,
)
from torch import nn

import mpkc
from mpkc import Request
from mpkc.artifact.summary import summarise
from mpkc.pipeline import make_plan
from mpkc.target import Target

# Its matrices have whole tiles, as stream-K needs, and the MLP's K ends within a round.
TILED = {"width": 256, "hidden": 320, "heads": 2, "kv_heads": 1, "head_dim": 64, "head_norm": True, "bias": True}


def kinds_by_bucket(folder):
    graphs = summarise(folder / "graph.bin", full=True)["graphs"]
    return {graph["rows"]: {task["kind"] for task in graph["tasks"]} for graph in graphs}


@pytest.fixture(scope="module")
def tiled():
    return Decoder(**TILED)


@pytest.fixture(scope="module")
def tiled_file(tiled, tmp_path_factory):
    return save_pt2(tiled, tmp_path_factory.mktemp("exported"))


@pytest.fixture(scope="module")
def tiled_folder(tiled_file, compile_model, tmp_path_factory):
    """It has every size of tile, with whole tiles and with stream-K, and a batch of 64."""
    folder = tmp_path_factory.mktemp("tiled")
    tuning = save_tuning(
        folder,
        max_decode_rows=1,
        stream_k={"16": True, "32": False, "64": True, "128": True, "256": False, "512": False},
        tile_tokens={"16": 16, "32": 32, "64": 64, "128": 128, "256": 128, "512": 256},
    )
    options = {"max_context": 600, "max_batch": 64, "prefill_rows": 512, "workers": 7, "dtype": "fp16"}
    return compile_model(tiled_file, folder / "out", tuning=tuning, **options)


@pytest.mark.parametrize("seed", range(4))
def test_logits_are_right_however_a_prompt_is_cut(seed, decoder, server_folder):
    rng, tokens = random.Random(seed), random_tokens(700)
    sequence, got = mpkc.load(server_folder, fill="nan", jitter_seed=seed).sequence(), []
    while len(sequence) < len(tokens):
        count = max((1 << rng.randint(0, 7)) + rng.randint(-1, 1), 1)
        got.append(sequence.logits(tokens[len(sequence) : len(sequence) + count]))
    assert worst_error(np.concatenate(got), decoder.logits([tokens])[0]) < TOLERANCE["fp16"]


def test_a_few_tokens_of_one_request_take_one_small_step(decoder, server_folder):
    ours, tokens = mpkc.load(server_folder, fill="nan"), random_tokens(136)
    sequence = ours.sequence()
    got = [sequence.logits(tokens[len(sequence) : len(sequence) + count]) for count in range(1, 17)]
    assert worst_error(np.concatenate(got), decoder.logits([tokens])[0]) < TOLERANCE["fp16"]
    assert ours.statistics()["steps"] == 16


@pytest.mark.parametrize("prompt", [3, 13, 14, 29, 61, 62, 200])
def test_prompts_and_decoding_share_a_step(prompt, decoder, server_folder):
    """The last request waits for a slot, and so its prompt begins beside the others' long contexts."""
    ours = mpkc.load(server_folder, fill="nan", kv_positions=20 * 64, steps_a_launch=1000)
    requests = [Request(random_tokens(length), count) for length, count in ((700, 9), (70, 9), (1, 9), (300, 2))]
    requests.append(Request(random_tokens(prompt), 3))
    assert_all_greedy(decoder, requests, serve_all(ours, requests)[0])
    # Alone, the prompt would take a step before the others' last.
    alone = mpkc.load(server_folder, kv_positions=20 * 64, steps_a_launch=1000)
    serve_all(alone, requests[:-1])
    assert ours.statistics()["steps"] == alone.statistics()["steps"]
    assert ours.statistics()["wide_steps"] == alone.statistics()["wide_steps"] + 1


def test_matmuls_carry_the_norms_and_the_append(tiled_file):
    prefill = make_plan(imported(tiled_file, 8), Target("host", 4), "bf16", 1).buckets[-1].graph
    layer = ["prefill_linear", "prefill_attention", "merge_attention", *["prefill_linear"] * 3]
    # Only the first layer's norm and the head's have a pass.
    assert [operator.kind for operator in prefill.operators][1:-3] == ["prefill_norm", *layer, *layer, "prefill_norm"]


def test_a_tuning_selects_the_buckets_that_use_stream_k(tiled_folder):
    buckets = kinds_by_bucket(tiled_folder)
    assert [rows for rows, kinds in buckets.items() if "stream_k_linear" in kinds] == [16, 64, 128]


@pytest.mark.parametrize("length", [2, 16, 17, 32, 33, 64, 65, 128, 129, 256, 385, 513])
def test_each_method_of_the_matmul_is_right_and_repeats(length, tiled, tiled_folder):
    inputs = {"input_ids": random_tokens(1, length)}
    got = mpkc.load(tiled_folder, fill="zero").run(inputs)["logits"]
    assert worst_error(got, tiled.logits(inputs["input_ids"])) < TOLERANCE["fp16"]
    assert mpkc.load(tiled_folder, fill="nan", jitter_seed=length).run(inputs)["logits"].tobytes() == got.tobytes()


@pytest.mark.parametrize("batch", [17, 32, 33, 64])
def test_a_large_batch_decodes_in_one_step(batch, tiled, tiled_folder):
    ours, tokens = mpkc.load(tiled_folder, step_rows=1, fill="nan"), random_tokens(batch, 3)
    assert worst_error(ours.run({"input_ids": tokens})["logits"], tiled.logits(tokens)) < TOLERANCE["fp16"]
    assert ours.statistics()["steps"] == 3


def test_many_requests_pass_through_a_batch_of_64(tiled, tiled_folder):
    rng = random.Random(0)
    requests = [Request(random_tokens(rng.choice([1, 2, 5, 62])), rng.randint(1, 5)) for _ in range(90)]
    ours = mpkc.load(tiled_folder, kv_positions=80 * 64, fill="nan")
    assert_all_greedy(tiled, requests, serve_all(ours, requests)[0])


def test_a_carried_norm_stays_finite_in_fp16(tiled, tiled_folder):
    """The residual stream times the norm's weight is beyond the range of fp16."""
    model = Decoder(**TILED)
    model.layers[0].out.bias[3] = 3e4
    model.layers[0].before_mlp.weight[3] = 8
    weights = {name: value for name, value in model.state_dict().items() if name.startswith("layers.0")}
    for length in (10, 30):
        tokens = random_tokens(1, length)
        got = mpkc.load(tiled_folder, weights=weights).run({"input_ids": tokens})["logits"]
        assert worst_error(got, model.logits(tokens)) < TOLERANCE["fp16"]


@pytest.mark.parametrize(("design", "weights"), [("sm_86", "packed"), ("sm_90a", "packed"), ("sm_100a", "plain")])
@pytest.mark.thorough(every=3)
def test_stream_k_is_right_with_the_kernel_of(design, weights, arch, tiled, tiled_file, tmp_path):
    tuning = save_tuning(tmp_path, stream_k={"32": True, "128": True})
    options = {"max_context": 300, "max_batch": 1, "prefill_rows": 256, "workers": 5, "weights": weights}
    ours = mpkc.load(mpkc.compile(tiled_file, tmp_path / "out", arch=f"{design}:{arch}", tuning=tuning, **options))
    for length in (19, 100, 270):
        tokens = random_tokens(1, length)
        assert worst_error(ours.run({"input_ids": tokens})["logits"], tiled.logits(tokens)) < TOLERANCE["bf16"]


def test_a_graph_of_rows_takes_steps_of_64(compile_model, tmp_path):
    model = sequential(nn.Linear(30, 140), nn.GELU(), nn.RMSNorm(140), nn.Linear(140, 70), nn.LayerNorm(70))
    folder = compile_model(save_pt2(model, tmp_path), tmp_path / "out", max_batch=64, dtype="fp16")
    assert "prefill_linear" in kinds_by_bucket(folder)[64]
    for rows in (1, 2, 64, 150):
        x = torch.randn(rows, 30)
        assert worst_error(run_plain(mpkc.load(folder, fill="nan"), x), model(x)) < TOLERANCE["fp16"]


def test_a_general_program_tiles_its_products_of_many_rows(compile_model, tmp_path):
    def function(self, x):
        hidden = self.norm(x.cumsum(0) / 12)
        return x + self.down(F.silu(self.gate(hidden)) * self.up(hidden)), self.gate(x[:64].flip(0))

    layers = {
        "norm": nn.LayerNorm(72),
        "gate": nn.Linear(72, 203),
        "up": nn.Linear(72, 203),
        "down": nn.Linear(203, 72),
    }
    model = fixed(function, torch.randn(150, 72), **layers)
    folder = compile_model(save_pt2(model, tmp_path), tmp_path / "out", dtype="fp16")
    (kinds,) = kinds_by_bucket(folder).values()
    assert {"prefill_linear", "linear"} <= kinds
    ours = mpkc.load(folder, fill="nan")
    got = ours.run(dict(zip(ours.inputs, model.example(), strict=True)))
    for result, want in zip(got.values(), model(*model.example()), strict=True):
        assert worst_error(result, want) < TOLERANCE["fp16"]
