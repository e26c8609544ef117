"""optimum's merged decoder: an export without a cache and one with it, as the branches of an `If` on an input."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from models import Decoder, imported, worst_error
from onnx import TensorProto, helper, parser
from torch import nn

from mpkc.errors import UnsupportedError

TOKENS = torch.randint(50, (1, 12), generator=torch.Generator().manual_seed(0))
OUTPUTS = ["logits", "new_keys", "new_values"]
FREE_AXES = {"tokens": {0: "batch", 1: "new"}, "keys": {0: "batch", 2: "past"}, "values": {0: "batch", 2: "past"}}


class Prompt(nn.Module):
    """Runs a decoder without a cache. The exporter leaves no join with these empty tensors in the graph."""

    def __init__(self, decoder):
        super().__init__()
        self.decoder = decoder

    def forward(self, tokens):
        return self.decoder(tokens, [torch.zeros(1, 1, 0, 1)] * 2)


class Step(Prompt):
    def forward(self, tokens, keys, values):
        return self.decoder(tokens, [keys, values])


class ScaledKeys(Decoder):
    """The export of scaled_dot_product_attention scales the keys after they have been cached."""

    def for_each_head(self, cache):
        self.is_key = not getattr(self, "is_key", False)
        return super().for_each_head(cache) * (0.7 if self.is_key else 1)


class Unmasked(Decoder):
    """Older exporters traced the branch with a cache at one token, where the model skips its causal mask."""

    def masked(self, scores, query, key):
        return scores


def export(module, example, path):
    names = list(FREE_AXES)[: len(example)]
    axes = {name: FREE_AXES[name] for name in names}
    torch.onnx.export(module, example, path, input_names=names, output_names=OUTPUTS, dynamic_axes=axes, dynamo=False)
    return onnx.load(path)


def small_decoder(kind=Decoder):
    decoder = kind(layers=1, layer_norm=True)
    decoder.norm = nn.Identity()
    return decoder


def save_merged(prompt_decoder, step_decoder, folder, cached_branch="then_branch"):
    """The branches share the initializers that are equal, which move to the outer graph."""
    tokens, past = step_decoder.example()
    step = export(Step(step_decoder), (tokens, *past), folder / "step.onnx")
    with pytest.MonkeyPatch.context() as patch:
        join = torch.cat
        patch.setattr(torch, "cat", lambda parts, axis: join(parts, axis) if parts[0].numel() else parts[1])
        prompt = export(Prompt(prompt_decoder), (tokens,), folder / "prompt.onnx")
    shared, branches = {}, {}
    other_branch = "else_branch" if cached_branch == "then_branch" else "then_branch"
    for attribute, graph in ((cached_branch, step.graph), (other_branch, prompt.graph)):
        names = {}
        for tensor in graph.initializer:
            name = tensor.name
            tensor.name = f"shared{len(shared)}"
            names[name] = shared.setdefault((tensor.raw_data, tuple(tensor.dims)), tensor).name
        for node in graph.node:
            node.input[:] = [names.get(name, name) for name in node.input]
        branches[attribute] = helper.make_graph(graph.node, attribute, [], graph.output)
    inputs = [*step.graph.input, helper.make_tensor_value_info("flag", TensorProto.BOOL, [1])]
    choice = helper.make_node("If", ["flag"], OUTPUTS, **branches)
    graph = helper.make_graph([choice], "merged", inputs, prompt.graph.output, shared.values())
    onnx.save(helper.make_model(graph, ir_version=9, opset_imports=step.opset_import), folder / "merged.onnx")
    return folder / "merged.onnx"


def logits_of_onnx_runtime(path, cached_branch="then_branch"):
    """Reads a prompt of five tokens, and then one token a call."""
    session, rows = onnxruntime.InferenceSession(path), []
    keys = values = np.zeros((1, 2, 0, 16), np.float32)
    for tokens in np.split(TOKENS.numpy(), range(5, TOKENS.shape[1]), 1):
        flag = np.array([bool(rows) == (cached_branch == "then_branch")])
        logits, keys, values = session.run(None, {"tokens": tokens, "keys": keys, "values": values, "flag": flag})
        rows.append(logits[0])
    return np.concatenate(rows)


def logits_of_mpkc(path):
    return imported(path, 20).evaluate({"input_ids": TOKENS[0].numpy()})["logits"]


@pytest.mark.parametrize("cached_branch", ["then_branch", "else_branch"])
@pytest.mark.parametrize(("prompt", "step"), [(ScaledKeys, ScaledKeys), (Decoder, Unmasked)])
def test_a_merged_decoder_is_a_decoder(prompt, step, cached_branch, tmp_path):
    path = save_merged(small_decoder(prompt), small_decoder(step), tmp_path, cached_branch)
    assert worst_error(logits_of_mpkc(path), logits_of_onnx_runtime(path, cached_branch)) < 1e-4


def test_branches_that_differ_are_refused(tmp_path):
    other = small_decoder()
    other.head.weight.mul_(2)
    with pytest.raises(UnsupportedError, match=r"input 'flag'.*changes with"):
        imported(save_merged(small_decoder(), other, tmp_path), 20)


def test_the_flag_of_another_model_is_not_dropped(tmp_path):
    model = parser.parse_model("""<ir_version: 9, opset_import: ["": 18]>
        g (float[1, 2, 3] x, float[1, 2, 3] extra, bool[1] flag) => (float[1, 2, 3] y) {
            y = If<then_branch = a () => (sum) { sum = Add(x, extra) }, else_branch = b () => (z) { z = Neg(x) }>(flag)
        }""")
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(UnsupportedError, match="branch depends on the values"):
        imported(tmp_path / "model.onnx")
