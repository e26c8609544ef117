"""Tasks that schedulers hand out compute the same bits as those that are dealt ahead of time."""

import pytest
import torch
from models import SERVER, TOLERANCE, random_tokens, run_plain, save_pt2, sequential, worst_error
from torch import nn

import mpkc
from mpkc.artifact.summary import summarise


def just_in_time(folder):
    """For each graph, the kinds of task that are, and those that aren't."""
    graphs = summarise(folder / "graph.bin", full=True)["graphs"]
    return [
        [{task["kind"] for task in graph["tasks"] if task["launch"] == launch} for launch in ("jit", "aot")]
        for graph in graphs
    ]


@pytest.mark.parametrize("launch", ["jit", "hybrid"])
def test_a_decoder_serves_alike(launch, decoder_file, server_folder, compile_model, tmp_path):
    folder = compile_model(decoder_file, tmp_path / "out", launch=launch, **SERVER)
    for jit, aot in just_in_time(folder):
        assert not aot if launch == "jit" else jit in ({"attention"}, {"prefill_attention", "merge_attention"})
    assert not any(jit for jit, _ in just_in_time(server_folder))

    prompts, tokens = [random_tokens(length) for length in (600, 1, 70, 5, 9)], random_tokens(3, 20)

    def results(model):
        return model.generate(prompts, 7, temperature=1, seed=0), model.run({"input_ids": tokens})["logits"].tobytes()

    expected = results(mpkc.load(server_folder))
    assert results(mpkc.load(folder, fill="nan")) == expected
    assert results(mpkc.load(folder, jitter_seed=1, steps_a_launch=3)) == expected


@pytest.mark.parametrize("workers", [1, 35])
def test_a_plain_graph_runs_just_in_time(workers, compile_model, tmp_path):
    model = sequential(nn.Linear(10, 400), nn.GELU(), nn.LayerNorm(400), nn.Linear(400, 50))
    options = {"launch": "jit", "workers": workers, "dtype": "fp16", "max_batch": 4}
    ours = mpkc.load(compile_model(save_pt2(model, tmp_path), tmp_path / "out", **options), jitter_seed=1)
    for rows in (1, 23, 1):
        x = torch.randn(rows, 10)
        assert worst_error(run_plain(ours, x), model(x)) < TOLERANCE["fp16"]
