"""torch.compile(backend="mpkc") against PyTorch. On the emulator, tensors are on the CPU."""

import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers
from hf_models import make_model
from models import TOLERANCE, randomise, worst_error
from torch import nn

from mpkc.artifact.summary import summarise
from mpkc.backend import kernel
from mpkc.backend.builds import built_folder
from mpkc.errors import FallbackWarning, InputError, UnsupportedError

LIMITS = {torch.bfloat16: TOLERANCE["bf16"], torch.float16: TOLERANCE["fp16"], torch.float32: 1e-5}


@pytest.fixture(autouse=True)
def device(arch):
    torch.compiler.reset()
    with torch.device("cpu" if arch == "host" else "cuda") as torch_device:
        yield torch_device


def compiled(function, **settings):
    return torch.compile(function, backend="mpkc", options={"fallback": False}, **settings)


def error(got, want):
    assert (got.dtype, got.device) == (want.dtype, want.device)
    return worst_error(got.detach().double().cpu(), want.detach().double().cpu())


@pytest.fixture
def builds(monkeypatch):
    """The folders that the backend has asked for."""
    folders = []
    monkeypatch.setattr(kernel, "built_folder", lambda plan: folders.append(built_folder(plan)) or folders[-1])
    return folders


class Gated(nn.Module):
    def __init__(self, width=40, hidden=1100):
        super().__init__()
        self.norm, self.gate, self.up = nn.RMSNorm(width, 1e-5), nn.Linear(width, hidden), nn.Linear(width, hidden)
        self.down, self.head = nn.Linear(hidden, width), nn.Linear(width, 2056)
        self.last = nn.Linear(2056, 21)
        randomise(self)

    def forward(self, x):
        y = self.norm(x)
        return self.last(self.head(x + self.down(F.silu(self.gate(y)) * self.up(y))).tanh())


@pytest.mark.parametrize(("dtype", "rows"), [(torch.bfloat16, 1), (torch.float16, 19), (torch.float32, 5)])
def test_a_module_keeps_its_type_and_follows_its_weights(dtype, rows):
    model, x = Gated().to(dtype), torch.randn(rows, 40, dtype=dtype)
    ours = compiled(model)
    changes = [
        lambda: None,
        lambda: model.gate.weight.mul_(-1),
        lambda: model.up.weight.data.mul_(2),
        lambda: model.norm.weight.data.neg_(),
        lambda: setattr(model.last.weight, "data", model.last.weight.flip(0)),
        lambda: setattr(model.head, "bias", nn.Parameter(model.head.bias + 1, False)),
    ]
    for change in changes:
        change()
        assert error(ours(x), model(x)) < LIMITS[dtype]


def test_a_build_serves_other_weights_and_later_runs(builds):
    x = torch.randn(2, 24)
    compiled(nn.Linear(24, 17))(x)
    before = (builds[0] / "libmodel.so").stat().st_mtime_ns
    torch.compiler.reset()
    other = nn.Linear(24, 17)
    assert error(compiled(other)(x), other(x)) < 1e-5
    assert (builds[1], (builds[1] / "libmodel.so").stat().st_mtime_ns) == (builds[0], before)


def test_sizes_and_numbers_may_change_between_calls():
    def function(x, scale):
        return (x * scale).softmax(0) / x.shape[0], x.shape[0] + 1

    ours = compiled(function)
    for rows, scale in [(3, 0.5), (5, 2.0), (5, 3.0), (3, 0.5)]:
        x = torch.randn(4, rows).T
        got, want = ours(x, scale), function(x, scale)
        assert error(got[0], want[0]) < 1e-5
        assert got[1] == want[1]


def test_writes_and_views_are_as_in_pytorch():
    def function(cache, count, x):
        cache.index_copy_(1, count + torch.arange(2, device=x.device), x)
        count += 2
        both = cache.sum(1) * 2
        return cache[0], both[:, :2], both.t(), count > 3

    ours, states = compiled(function), [(torch.zeros(2, 9, 3), torch.zeros((), dtype=torch.int32)) for _ in "ab"]
    for _ in range(2):
        x = torch.randn(13)[1:].view(2, 2, 3)
        got, want = ours(*states[0], x), function(*states[1], x)
        for results in (got, want):
            results[0].add_(1), results[1].zero_()
        torch.testing.assert_close((got, states[0]), (want, states[1]))
    states[0][1].fill_(8)
    with pytest.raises(InputError, match=r"out of range.*index_copy_"):
        ours(*states[0], x)
    assert torch.equal(states[0][0][:, :8], states[1][0][:, :8])


def test_an_index_out_of_range_gives_nan_and_fails_the_next_call():
    table, places = nn.Embedding(5, 3), torch.tensor([1, 4])
    ours = compiled(lambda places: table(places).relu() + 1)
    assert ours(places + 1).isnan().any()
    with pytest.raises(InputError, match="out of range"):
        ours(places)
    assert error(ours(places), table(places).relu() + 1) < 1e-6


def test_an_unsupported_graph_runs_in_pytorch_with_one_warning():
    def function(x):
        return x.cummax(1)[0] + 1

    ours = torch.compile(function, backend="mpkc", dynamic=True)
    with warnings.catch_warnings(record=True, action="always", category=FallbackWarning) as caught:
        for rows in (2, 2, 3):
            x = torch.randn(rows, 5)
            assert torch.equal(ours(x), function(x))
    (warning,) = (record for record in caught if record.category is FallbackWarning)
    assert "aten.cummax" in str(warning.message)
    with pytest.raises(UnsupportedError, match="float64"):
        compiled(lambda x: x.exp())(x.double())


def test_inference_mode_and_autocast(device):
    def function(total, x):
        return model(x), total.add_(1)

    with torch.inference_mode(), torch.autocast(device.type, torch.bfloat16):
        model, x, total = (
            nn.Sequential(nn.Linear(24, 40), nn.GELU(), nn.Linear(40, 16)),
            torch.randn(3, 24),
            torch.zeros(2),
        )
        assert error(compiled(function)(total, x)[0], model(x)) < TOLERANCE["bf16"]
    assert total.tolist() == [1, 1]


def test_gradients_flow_through_the_kernel():
    model, x = nn.Sequential(nn.Linear(12, 9), nn.Softsign(), nn.Tanhshrink(), nn.Softshrink(0.001)), torch.randn(3, 12)
    with torch.enable_grad():
        got, want = (
            torch.autograd.grad(module(x).square().sum(), model[0].weight) for module in (compiled(model), model)
        )
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("norm_first", [False, True])
def test_torchs_own_encoder_layer(norm_first):
    layer = nn.TransformerEncoderLayer(32, 2, 48, activation="gelu", batch_first=True, norm_first=norm_first)
    x, padding = torch.randn(2, 7, 32), torch.arange(7) >= torch.tensor([[7], [4]])
    got, want = (module(x, src_key_padding_mask=padding) for module in (compiled(randomise(layer)), layer))
    assert error(got, want) < 1e-5


def test_a_transformers_decoder_generates_with_the_callers_static_cache(builds):
    model = make_model("qwen3", torch.float16)
    prompt, mask = torch.tensor([[0, 0, 5, 9, 3], [4, 8, 1, 6, 2]]), torch.tensor([[0, 0, 1, 1, 1], [1] * 5])

    def generate(**options):
        cache = transformers.StaticCache(model.config, max_cache_len=150)
        options |= {"output_logits": True, "return_dict_in_generate": True, "min_new_tokens": 4, "max_new_tokens": 4}
        result = model.generate(prompt, attention_mask=mask, past_key_values=cache, pad_token_id=0, **options)
        entries = [tensor[1, :, :8] for layer in cache.layers for tensor in (layer.keys, layer.values)]
        return torch.stack(result.logits), entries

    config = transformers.CompileConfig(backend="mpkc")
    config._compile_all_devices = True  # or transformers would compile nothing for the CPU
    want, got = generate(disable_compile=True), generate(compile_config=config)
    assert max(map(error, [got[0], *got[1]], [want[0], *want[1]])) < TOLERANCE["fp16"]
    assert builds
    for folder in builds:
        operators = summarise(folder / "graph.bin")["operators"]
        assert (operators["linear"], operators["masked_attention"], operators.get("matmul")) == (13, 2, None)


def test_it_runs_on_the_current_stream_and_in_a_cuda_graph(device):
    if device.type != "cuda":
        pytest.skip("the emulator has no streams")
    model, x = Gated().half(), torch.randn(2, 40).half()
    ours, stream = compiled(model), torch.cuda.Stream()
    ours(x), torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        x.neg_()
        assert error(ours(x), model(x)) < TOLERANCE["fp16"]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = ours(x)
    for _ in range(3):
        x.normal_(), graph.replay()
        assert max(error(output, model(x)) for output in (result, ours(x))) < TOLERANCE["fp16"]
