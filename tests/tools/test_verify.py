"""mpkc verify passes a right artifact, and names the place of a planted fault."""

import copy
import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from commands import fail, invoke, succeed
from models import Decoder, Plain, fixed, save_pt2, sequential
from torch import nn

import mpkc
from mpkc import pipeline
from mpkc.ops.attention import Attention


def test_a_decoder_agrees_in_both_kinds_of_step(decoder_folder, decoder_file, tmp_path):
    np.savez(tmp_path / "in.npz", input_ids=[[1, 2, 3], [4, 5, 6]])
    report = json.loads(succeed("verify", decoder_folder, decoder_file, "--json", "--inputs", tmp_path / "in.npz"))
    assert [comparison["run"] for comparison in report["comparisons"]] == ["a prompt", "a token at a time"] * 2
    assert all(0 < comparison["error"] < 0.02 for comparison in report["comparisons"])
    result = invoke("verify", decoder_folder, decoder_file, "--tolerance", 1e-4)
    assert (result.exit_code, result.stdout[:4]) == (1, "FAIL")
    assert "each operator is right, but their rounding adds up" in result.stderr


@pytest.mark.parametrize("name", ["layers.1.up.weight", "head.weight"])
def test_another_weight_is_found(name, decoder, decoder_folder, tmp_path):
    other = copy.deepcopy(decoder)
    other.get_parameter(name)[:16].neg_()
    path = save_pt2(other, tmp_path)
    for inputs in (None, {"input_ids": [[3]]}):
        parting = mpkc.verify(decoder_folder, path, inputs=inputs).parting
        assert "linear of aten.linear" in parting
        assert name in parting


def test_a_wrong_pass_is_named(decoder_file, compile_model, monkeypatch, tmp_path):
    def halve_scales(graph):
        halved = (replace(op, scale=op.scale / 2) if isinstance(op, Attention) else op for op in graph.operators)
        return graph.with_operators(halved)

    monkeypatch.setattr(pipeline, "GRAPH_PASSES", (*pipeline.GRAPH_PASSES, pipeline.Pass(halve_scales)))
    other = compile_model(decoder_file, tmp_path, max_context=16, max_batch=1)
    assert "after its step 'halve_scales'" in mpkc.verify(other, decoder_file).parting


@pytest.mark.parametrize("is_general", [False, True])
def test_an_overflow_is_found_where_it_begins(is_general, compile_model, tmp_path):
    def function(self, x):
        y = self.last(self.big(self.first(x)) * 1e6) / 1e6
        return y - y.mean(0) if is_general else y

    model = Plain(function, 12, first=nn.Linear(12, 12), big=nn.Linear(12, 12), last=nn.Linear(12, 12))
    path = save_pt2(model, tmp_path)
    folder = compile_model(path, tmp_path / "out", dtype="fp16", dims={"inputs_0.0": [2, 5]})
    report = mpkc.verify(folder, path)
    assert len(report.comparisons) == 1 + is_general
    assert "(node 'linear_1'): given its inputs, its result is not finite" in report.parting


def test_what_cannot_be_compared_is_refused(decoder_folder, tmp_path):
    assert "inputs or outputs differ" in fail("verify", decoder_folder, save_pt2(sequential(nn.Linear(3, 3)), tmp_path))
    assert "another graph" in mpkc.verify(decoder_folder, save_pt2(Decoder(layers=1), tmp_path)).parting


def test_the_reference_has_the_graphs_own_types_and_writes(compile_model, tmp_path):
    def function(self, x, rounds):
        y = x + 1000
        y[0] = 5
        return y - (y.half().float() if rounds else y.floor())

    paths = {}
    for rounds in (True, False):
        (folder := tmp_path / str(rounds)).mkdir()
        paths[rounds] = save_pt2(fixed(partial(function, rounds=rounds), torch.randn(3, 40)), folder)
    folder = compile_model(paths[True], tmp_path / "out", dtype="fp32")
    assert mpkc.verify(folder, paths[True]).parting is None
    assert mpkc.verify(folder, paths[False]).parting
