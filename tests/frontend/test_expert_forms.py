"""Every spelling of a mixture of experts has PyTorch's meaning, or is refused."""

import pytest
import torch
from hf_models import Wrapped, make_model, save_torchscript_onnx
from models import imported, save_onnx, save_pt2, worst_error
from safetensors.torch import load_file, save_file
from sparse_models import Experts, block

from mpkc.errors import ModelFileError, UnsupportedError
from mpkc.frontend import import_model
from mpkc.frontend.reference import decoder_logits, program_outputs
from mpkc.pipeline import rewrite

TOKENS = torch.randint(8, 50, (1, 20), generator=torch.Generator().manual_seed(0))
REMEDY = r'baked them in.*set_experts_implementation\("batched_mm"\)'


def save_traced(model, folder):
    torch.onnx.export(
        model, model.example(), folder / "model.onnx", input_names=["x"], dynamic_axes={"x": [0]}, dynamo=False
    )
    return folder / "model.onnx"


def assert_means(model, path):
    found, want = import_model(str(path), 32, {}, {}, False), model(TOKENS).logits[0]
    graph = rewrite(found.graph)
    assert worst_error(graph.evaluate({"input_ids": TOKENS[0].numpy()})["logits"], want) < 1e-4
    assert worst_error(decoder_logits(found.signature, TOKENS[0].numpy()), want) < 1e-4
    return [operator.kind for operator in graph.operators]


@pytest.mark.parametrize(("family", "generic"), [("mixtral", 0), ("qwen2_moe", 2)])
@pytest.mark.thorough(every=2)
def test_a_folder_of_single_experts_gives_transformers_logits(family, generic, tmp_path):
    model = make_model(family)
    model.save_pretrained(tmp_path)
    kinds = assert_means(model, tmp_path)
    assert (kinds.count("expert_up"), kinds.count("expert_down"), kinds.count("generated")) == (2, 2, generic)

    tensors = {name: value.clone() for name, value in load_file(tmp_path / "model.safetensors").items()}
    del tensors[next(name for name in tensors if ".experts.4." in name)]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ModelFileError, match=r"lack expert 4's part of 'model\.layers\.0\.mlp\.experts\."):
        imported(tmp_path)


@pytest.mark.parametrize(("spelling", "save"), [("grouped_mm", save_pt2), ("batched_mm", save_torchscript_onnx)])
@pytest.mark.thorough(every=2)
def test_transformers_exports_need_no_generic_task(spelling, save, tmp_path):
    model = make_model("qwen3_moe", torch.bfloat16 if spelling == "grouped_mm" else torch.float32)
    model.set_experts_implementation(spelling)
    path = save(Wrapped(model), tmp_path)
    model.set_experts_implementation("eager")
    layer = ["linear", "attention", "linear", "linear", "expert_up", "expert_down"]
    assert assert_means(model.float(), path) == ["embed", *layer, *layer, "linear", "sample"]


@pytest.mark.parametrize(
    ("options", "save"),
    [
        ({"spelling": "gathered", "sigmoid": True, "bias": True}, save_pt2),
        ({"spelling": "gathered", "count": 3, "chosen": 1, "sigmoid": True}, save_onnx),
        ({"spelling": "masked", "bias": True}, save_pt2),
        ({"spelling": "masked", "count": 2}, save_traced),
        ({"spelling": "unrolled", "count": 9, "chosen": 4}, save_traced),
        ({"spelling": "unrolled"}, save_pt2),
        ({"spelling": "sliced", "bias": True}, save_traced),
    ],
    ids=lambda case: getattr(case, "__name__", None) or case["spelling"],
)
def test_a_block_has_one_meaning_in_any_spelling(options, save, tmp_path):
    model, x = block(**options), torch.randn(30, 48)
    found = import_model(str(save(model, tmp_path)), None, {}, {}, False)
    graph, feeds = rewrite(found.graph), {found.program.inputs[0].name: x.numpy()}
    assert [op.kind for op in graph.operators if op.kind.startswith("expert")] == ["expert_up", "expert_down"]
    for results in graph.evaluate(feeds), program_outputs(found.program, feeds):
        assert worst_error(*results.values(), model(x)) < 1e-5


def test_experts_that_a_trace_baked_in_are_refused_with_the_remedy(tmp_path):
    with pytest.raises(UnsupportedError, match=REMEDY):
        imported(save_traced(block(spelling="baked", count=9), tmp_path))
    model = make_model("mixtral")
    model.set_experts_implementation("eager")
    with pytest.raises(UnsupportedError, match=REMEDY):
        imported(save_torchscript_onnx(Wrapped(model), tmp_path))


class Squared(Experts):
    def route(self, x):
        weights, experts = super().route(x)
        return weights * weights, experts


class Swapped(Experts):
    def route(self, x):
        weights, experts = super().route(x)
        return weights.flip(-1), experts


class OneFavoured(Experts):
    def route(self, x):
        weights, experts = super().route(x)
        return weights * (1 + (experts == 3)), experts


class Limited(Experts):
    """An expert takes two rows, and drops the rest."""

    def route(self, x):
        weights, experts = super().route(x)
        counts = (experts[..., None] == torch.arange(self.count)).sum(1).cumsum(0)
        return weights * (counts.gather(-1, experts) <= 2), experts


class Grouped(Experts):
    """It chooses among the even experts or the odd ones."""

    def route(self, x):
        logits = self.router(x)
        group = logits.unflatten(-1, (-1, 2)).amax(1).topk(1).indices
        logits, experts = logits.masked_fill(torch.arange(self.count) % 2 != group, -torch.inf).topk(self.chosen)
        return logits.softmax(-1), experts


@pytest.mark.parametrize("kind", [Squared, Swapped, OneFavoured, Limited, Grouped])
def test_other_routing_is_left_to_a_general_program(kind, tmp_path):
    model, x = block(kind, count=6), torch.randn(9, 48)
    path = save_pt2(model, tmp_path)
    with pytest.raises(UnsupportedError, match="--dim"):
        imported(path)
    program = import_model(str(path), None, {}, {"inputs_0": (9, 48)}, False)
    assert program.graph.is_general
    assert worst_error(*program.graph.evaluate({"inputs_0": x.numpy()}).values(), model(x)) < 1e-5
