"""Small PyTorch models, which are both the input of the tests and their reference, and the ways to export them."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from mpkc.codegen.tuning_file import save_choices
from mpkc.frontend import import_model
from mpkc.frontend.trace.tracer import Tracer
from mpkc.ir.choices import Choices

# For the relative distance of a row. PyTorch's own 16-bit results on these models reach up to 80% of it.
TOLERANCE = {"bf16": 0.06, "fp16": 0.015}
# Options under which a decoder has every bucket up to 256 tokens, and four splits of each KV head's contexts.
SERVER = {"max_context": 1100, "prefill_rows": 256, "workers": 8, "dtype": "fp16"}
STEPS = pytest.mark.parametrize("step_rows", [1, None], ids=["decode", "prefill"])


def worst_error(got, want):
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    assert got.shape == want.shape
    return np.max(np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1))


def is_greedy(decoder, prompt, tokens):
    """Each token is PyTorch's choice, or within rounding of it."""
    logits = decoder.logits([prompt + tokens])[0, len(prompt) - 1 : -1]
    return bool(tokens) and np.all(logits.max(-1) - logits[np.arange(len(tokens)), tokens] < 0.02)


def random_tokens(*shape):
    return torch.randint(Design.vocabulary, shape).tolist()


def randomise(model):
    """Under these weights a wrong gain, mask or rotation shows in the output."""
    generator = torch.Generator().manual_seed(1)
    for name, weight in model.requires_grad_(False).named_parameters():
        noise = torch.randn(weight.shape, generator=generator, device="cpu")
        is_gain = weight.ndim == 1 and not name.endswith("bias")
        weight.copy_(noise * weight.shape[-1] ** -0.5 if weight.ndim > 1 else is_gain + 0.25 * noise)
    return model.eval()


@dataclass(frozen=True)
class Design:
    vocabulary: int = 101
    width: int = 48
    hidden: int = 72
    layers: int = 2
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 16
    rotary_dims: int | None = None
    interleaved: bool = False
    head_norm: bool = False
    bias: bool = False
    tied: bool = False
    layer_norm: bool = False
    window: int | None = None


class Layer(nn.Module):
    def __init__(self, d):
        super().__init__()
        norm = nn.LayerNorm if d.layer_norm else nn.RMSNorm
        self.before_attention, self.before_mlp = norm(d.width, 1e-5), norm(d.width, 1e-5)
        self.q, self.k, self.v = (nn.Linear(d.width, n * d.head_dim, d.bias) for n in (d.heads, d.kv_heads, d.kv_heads))
        self.q_norm, self.k_norm = (nn.RMSNorm(d.head_dim, 1e-6) if d.head_norm else nn.Identity() for _ in "qk")
        self.out = nn.Linear(d.heads * d.head_dim, d.width, d.bias)
        self.gate, self.up = (nn.Linear(d.width, d.hidden, d.bias) for _ in "gu")
        self.down = nn.Linear(d.hidden, d.width, d.bias)


class Decoder(nn.Module):
    """Spelled unlike transformers: no mask or position inputs, and attention written out. Tests override its parts."""

    def __init__(self, **design):
        super().__init__()
        self.design = d = Design(**design)
        self.embedding = nn.Embedding(d.vocabulary, d.width)
        self.layers = nn.ModuleList(Layer(d) for _ in range(d.layers))
        self.norm, self.head = nn.RMSNorm(d.width, 1e-5), nn.Linear(d.width, d.vocabulary, False)
        if d.tied:
            self.head.weight = self.embedding.weight
        dims = d.head_dim if d.rotary_dims is None else d.rotary_dims
        self.register_buffer("frequencies", 100 ** -(torch.arange(dims // 2) / max(dims // 2, 1)), persistent=False)
        randomise(self)

    def angles(self, positions):
        return positions[:, None] * self.frequencies

    def rotate(self, x, angles):
        half = len(self.frequencies)
        if not half:
            return x
        cuts = (
            (slice(0, 2 * half, 2), slice(1, 2 * half, 2))
            if self.design.interleaved
            else (slice(half), slice(half, 2 * half))
        )
        a, b = (x[..., cut] for cut in cuts)
        pair = [a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()]
        turned = torch.stack(pair, -1).flatten(-2) if self.design.interleaved else torch.cat(pair, -1)
        return torch.cat([turned, x[..., 2 * half :]], -1) if 2 * half < x.shape[-1] else turned

    def masked(self, scores, query, key):
        window = self.design.window
        return scores.masked_fill((key > query) | (key <= query - window) if window else key > query, -torch.inf)

    def for_each_head(self, cache):
        return cache.repeat_interleave(self.design.heads // self.design.kv_heads, 1)

    def mlp(self, layer, x):
        return layer.down(F.silu(layer.gate(x)) * layer.up(x))

    def forward(self, tokens, past):
        d, (batch, new), old = self.design, tokens.shape, past[0].shape[2]
        positions = torch.arange(old, old + new)
        x, angles, present = self.embedding(tokens), self.angles(positions), []
        for layer, keys, values in zip(self.layers, past[::2], past[1::2], strict=True):
            y = layer.before_attention(x)
            q, k, v = (f(y).view(batch, new, -1, d.head_dim).transpose(1, 2) for f in (layer.q, layer.k, layer.v))
            keys, values = torch.cat([keys, self.rotate(layer.k_norm(k), angles)], 2), torch.cat([values, v], 2)
            scores = self.rotate(layer.q_norm(q), angles) @ self.for_each_head(keys).transpose(2, 3)
            scores = self.masked(scores / (0.5 * d.head_dim**0.5), positions[:, None], torch.arange(old + new))
            x = x + layer.out((scores.softmax(-1) @ self.for_each_head(values)).transpose(1, 2).flatten(2))
            x = x + self.mlp(layer, layer.before_mlp(x))
            present += [keys, values]
        return self.head(self.norm(x)), *present

    def example(self, batch=2, new=3, old=5):
        d = self.design
        past = [torch.zeros(batch, d.kv_heads, old, d.head_dim) for _ in range(2 * d.layers)]
        return torch.randint(d.vocabulary, (batch, new)), past

    def free_sizes(self):
        return {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}, [{0: Dim.DYNAMIC, 2: Dim.DYNAMIC}] * (2 * self.design.layers)

    def logits(self, tokens):
        return self(torch.as_tensor(tokens), self.example(len(tokens), old=0)[1])[0].numpy()


class Plain(nn.Module):
    """A function of rows, with the layers that it uses."""

    def __init__(self, function, *widths, **layers):
        super().__init__()
        self.function, self.widths = function, widths
        for name, layer in layers.items():
            self.add_module(name, layer)
        randomise(self)

    def forward(self, *inputs):
        return self.function(self, *inputs)

    def example(self, rows=3):
        return tuple(torch.randn(rows, width) for width in self.widths)

    def free_sizes(self):
        return (tuple({0: Dim.DYNAMIC} for _ in self.widths),)


def sequential(*layers):
    return Plain(lambda self, x: self.layers(x), layers[0].in_features, layers=nn.Sequential(*layers))


def save_pt2(model, folder, decompose=False):
    program = torch.export.export(model, model.example(), dynamic_shapes=model.free_sizes())
    torch.export.save(program.run_decompositions() if decompose else program, folder / "model.pt2")
    return folder / "model.pt2"


def save_onnx(model, folder, **options):
    path = folder / "model.onnx"
    torch.onnx.export(model, model.example(), path, dynamic_shapes=model.free_sizes(), verbose=False, **options)
    return path


def save_tuning(folder, **choices):
    save_choices(Choices(**choices), folder / "tuning.json")
    return folder / "tuning.json"


def traced(program, *arrays, precise=False):
    """With known inputs, every operator is evaluated."""
    t = Tracer(precise)
    return [t.dense(node) for node in program.trace(t, [t.literal(array) for array in arrays])]


def imported(path, max_context=None, dims=None, dtype=None):
    return import_model(str(path), max_context, dims or {}, {}, random_weights=False, dtype=dtype).graph


def run_plain(ours, x):
    (output,) = ours.run(dict.fromkeys(ours.inputs, x)).values()
    return output


def serve_all(model, requests, **options):
    tokens, last = [[] for _ in requests], {}
    for update in model.serve(requests, **options):
        tokens[update.index] += update.tokens
        last[update.index] = update
    return tokens, [last[index] for index in range(len(requests))]


def assert_all_greedy(decoder, requests, results):
    for request, tokens in zip(requests, results, strict=True):
        assert len(tokens) == request.max_new_tokens
        assert is_greedy(decoder, request.tokens, tokens)


def fixed(function, *examples, **layers):
    model = Plain(function, **layers)
    model.example, model.free_sizes = lambda: examples, lambda: None
    return model
