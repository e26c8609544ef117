"""transformers' models, by every route, against transformers."""

import json
from functools import partial

import pytest
import torch
from hf_models import WithoutCache, Wrapped, make_model, save_torchscript_onnx
from models import TOLERANCE, imported, save_onnx, save_pt2, worst_error
from safetensors.torch import load_file, save_file

import mpkc
from mpkc.artifact.summary import summarise
from mpkc.errors import InputError, ModelFileError


def save_folder(model, folder, **options):
    model.model.save_pretrained(folder / "model", **options)
    return folder / "model"


ROUTES = {
    "onnx": save_onnx,
    "onnx opset 23": partial(save_onnx, opset_version=23),
    "torchscript onnx": save_torchscript_onnx,
    "pt2": save_pt2,
    "core aten pt2": partial(save_pt2, decompose=True),
    "sharded folder": partial(save_folder, max_shard_size="50KB"),
}
TOKENS = torch.randint(131, (2, 20), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.thorough(every=2)
def test_every_route_gives_the_same_function_and_plan(route, tmp_path):
    model = make_model("qwen3")
    path = ROUTES[route](Wrapped(model), tmp_path)
    got = imported(path, 32).evaluate({"input_ids": TOKENS[0].numpy()})["logits"]
    assert worst_error(got, model(TOKENS[:1]).logits[0]) < 1e-4

    folder = mpkc.compile(path, tmp_path / "out", arch="sm_90a", build=False, max_context=32, max_batch=1)
    summary = summarise(folder / "graph.bin")
    assert summary["operators"] == {"embed": 1, "linear": 9, "attention": 2, "rearm": 1, "sample": 1}
    stored = load_file(tmp_path / "out/weights.safetensors")
    assert sum(tensor.numel() == 131 * 40 for tensor in stored.values()) == 1, "the tied embedding is stored once"


@pytest.mark.parametrize(("family", "dtype", "route"), [("llama", "fp16", "pt2"), ("qwen3", "bf16", "onnx")])
@pytest.mark.thorough(every=2)
def test_a_16_bit_file_runs_in_its_own_type(family, dtype, route, compile_model, tmp_path):
    model = make_model(family, torch.float16 if dtype == "fp16" else torch.bfloat16)
    folder = compile_model(ROUTES[route](Wrapped(model), tmp_path), tmp_path / "out", max_context=32, max_batch=2)
    assert summarise(folder / "graph.bin")["dtype"] == dtype
    got = mpkc.load(folder).run({"input_ids": TOKENS})["logits"]
    assert worst_error(got, model.float()(TOKENS).logits) < TOLERANCE[dtype]


def test_an_export_without_a_cache_gets_one_and_keeps_its_length(tmp_path):
    model = make_model("llama")
    path = save_pt2(WithoutCache(model), tmp_path)
    graph = imported(path)
    assert graph.max_context == 20
    assert worst_error(graph.evaluate({"input_ids": TOKENS[0].numpy()})["logits"], model(TOKENS[:1]).logits[0]) < 1e-4
    with pytest.raises(InputError, match="exported for 20 tokens"):
        imported(path, 21)


def test_a_config_alone_compiles_and_takes_a_state_dict(compile_model, tmp_path):
    model = make_model("qwen3")
    (tmp_path / "config.json").write_text(model.config.to_json_string(), "utf-8-sig", newline="\r\n")
    with pytest.raises(ModelFileError, match=r"model\.safetensors is missing.*--random-weights"):
        compile_model(tmp_path, tmp_path / "out")
    folder = compile_model(tmp_path / "config.json", tmp_path / "out", random_weights=True, max_batch=2)
    assert [name.split(".")[0] for name in load_file(folder / "weights.safetensors")] == ["rotary"]

    random = mpkc.load(folder)
    assert random.max_context == 96
    assert 0.5 < random.run({"input_ids": TOKENS[:, :4]})["logits"].std() < 2
    got = mpkc.load(folder, weights=model.state_dict()).run({"input_ids": TOKENS})["logits"]
    assert worst_error(got, model(TOKENS).logits) < TOLERANCE["bf16"]


def test_a_folder_that_contradicts_itself_is_refused(tmp_path):
    folder = save_folder(Wrapped(make_model("llama")), tmp_path)
    weights, config = folder / "model.safetensors", folder / "config.json"
    whole, tensors = weights.read_bytes(), {name: value.clone() for name, value in load_file(weights).items()}

    weights.write_bytes(whole[:-100])
    with pytest.raises(ModelFileError, match="cut short"):
        imported(folder)
    del tensors["model.norm.weight"]
    save_file(tensors, weights)
    with pytest.raises(ModelFileError, match=r"no floating-point tensor 'model\.norm\.weight'"):
        imported(folder)
    weights.write_bytes(whole)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"intermediate_size": 64}))
    with pytest.raises(ModelFileError, match=r"gate_proj\.weight' is \[56, 40\], and config\.json makes it \[64, 40\]"):
        imported(folder)
    config.write_text("{")
    with pytest.raises(ModelFileError, match=r"can't read .*config\.json"):
        imported(folder)
