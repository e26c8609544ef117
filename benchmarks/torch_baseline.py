"""Times the kernel-per-operator baseline: one bf16 decode or prefill step in fully tuned PyTorch.

It fuses the QKV and gate/up weights, reads a static KV cache at its exact length with the fused attention kernel, and
samples greedily on the GPU. Inductor uses coordinate-descent tuning, and the whole step is replayed as one CUDA graph.
"""

import json
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias, cast

import torch
import torch._inductor.config
import torch.nn.functional as F
from torch import Tensor

Matrix: TypeAlias = Tensor | tuple[Tensor, Tensor]  # A quantised one is its codes and their scales.
Weights = dict[str, Matrix]
INT4_GROUP = 128


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    qk_norm: bool
    experts: int
    chosen: int

    @staticmethod
    def read(folder: Path) -> "Shape":
        c = json.loads((folder / "config.json").read_text())
        sizes = c["num_hidden_layers"], c["hidden_size"], c.get("moe_intermediate_size", c["intermediate_size"])
        heads = c["num_attention_heads"], c["num_key_value_heads"], c["head_dim"]
        experts = c.get("num_experts", 0), c.get("num_experts_per_tok", 0)
        return Shape(*sizes, *heads, c["vocab_size"], c["model_type"].startswith("qwen3"), *experts)


def random(*size: int, std: float | None = None) -> Tensor:
    return torch.empty(size, device="cuda", dtype=torch.bfloat16).normal_(std=std or size[-1] ** -0.5)


def matrix(quantize: str | None, *size: int) -> Matrix:
    if not quantize:
        return random(*size)
    n, k = size
    if quantize == "fp8":
        return random(n, k, std=64).to(torch.float8_e4m3fn), random(n, std=k**-0.5 / 64)
    nibbles = torch.randint(256, (n, k // 2), device="cuda", dtype=torch.uint8)
    return torch._convert_weight_to_int4pack(nibbles, 8), random(k // INT4_GROUP, n, 2, std=k**-0.5 / 5)


def linear(x: Tensor, w: Matrix) -> Tensor:
    """Inductor fuses the conversion of FP8 into the product. Int4 takes PyTorch's own kernel, tinygemm."""
    if isinstance(w, Tensor):
        return F.linear(x, w)
    codes, scales = w
    if codes.dtype == torch.float8_e4m3fn:
        return F.linear(x, codes.to(x.dtype)) * scales
    return torch._weight_int4pack_mm(x, codes, INT4_GROUP, scales)


def make_layer(s: Shape, quantize: str | None) -> Weights:
    stack = [s.experts] if s.experts else []
    return {
        "qkv": matrix(quantize, (s.heads + 2 * s.kv_heads) * s.head_dim, s.hidden),
        "o": matrix(quantize, s.hidden, s.heads * s.head_dim),
        "router": random(s.experts, s.hidden),
        "gate_up": matrix(quantize, *stack, 2 * s.ffn, s.hidden),
        "down": matrix(quantize, *stack, s.hidden, s.ffn),
        "attn_norm": 1 + random(s.hidden),
        "mlp_norm": 1 + random(s.hidden),
        "q_norm": 1 + random(s.head_dim),
        "k_norm": 1 + random(s.head_dim),
    }


def norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, 1e-6)


def rotate(x: Tensor, rope: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return x * rope[0] + torch.cat([-b, a], -1) * rope[1]


def mlp(s: Shape, w: Weights, x: Tensor) -> Tensor:
    if not s.experts:
        gate, up = linear(x, w["gate_up"]).chunk(2, -1)
        return linear(F.silu(gate) * up, w["down"])
    gate_up, down = cast(Tensor, w["gate_up"]), cast(Tensor, w["down"])
    scores, chosen = F.linear(x, w["router"]).topk(s.chosen)
    # Inductor fuses the gathers into these products and sums. It reads an expert once for each of its tokens.
    gate, up = (gate_up[chosen] * x[:, None, None]).sum(-1).chunk(2, -1)
    hidden = F.silu(gate) * up * scores.softmax(-1)[..., None]
    return (down[chosen] * hidden[:, :, None]).sum(-1).sum(1)


def block(s: Shape, w: Weights, x: Tensor, keys: Tensor, values: Tensor, rope: Tensor, at: Tensor) -> Tensor:
    qkv = linear(norm(x, w["attn_norm"]), w["qkv"]).view(len(keys), len(at), -1, s.head_dim)
    q, k, v = qkv.transpose(1, 2).split([s.heads, s.kv_heads, s.kv_heads], 1)
    if s.qk_norm:
        q, k = norm(q, w["q_norm"]), norm(k, w["k_norm"])
    keys[:, :, at], values[:, :, at] = rotate(k, rope), v
    if len(at) > 1:
        mixed = F.scaled_dot_product_attention(rotate(q, rope), keys, values, is_causal=True, enable_gqa=True)
    else:
        mixed = F.scaled_dot_product_attention(rotate(q, rope), keys, values, enable_gqa=True)
    x = x + linear(mixed.transpose(1, 2).reshape(len(x), -1), w["o"])
    return x + mlp(s, w, norm(x, w["mlp_norm"]))


def head(x: Tensor, norm_weight: Tensor, table: Tensor) -> Tensor:
    return F.linear(norm(x, norm_weight), table).argmax(-1)


class Baseline:
    """With `any_length`, one compile serves prompts of all lengths. Each length still gets its own CUDA graph."""

    def __init__(self, folder: Path, any_length: bool = False, quantize: str | None = None) -> None:
        torch._inductor.config.coordinate_descent_tuning = True
        torch.compiler.reset()
        self.shape = s = Shape.read(folder)
        self.any_length = any_length
        self.block, self.head = (torch.compile(f, fullgraph=True, dynamic=False) for f in (block, head))
        self.layers = [make_layer(s, quantize) for _ in range(s.layers)]
        self.table, self.norm_weight = random(s.vocabulary, s.hidden), 1 + random(s.hidden)

    def make_step(self, batch: int, context: int, new: int) -> Callable[[], None]:
        """`new` is 1, or the whole context."""
        s = self.shape
        rope = random(2, new, s.head_dim, std=0.7)
        caches = [[random(batch, s.kv_heads, context, s.head_dim, std=1) for _ in "kv"] for _ in self.layers]
        tokens = torch.randint(s.vocabulary, (batch * new,), device="cuda")
        at = torch.arange(context - new, context, device="cuda")
        last = torch.arange(1, batch + 1, device="cuda") * new - 1 if self.any_length else slice(new - 1, None, new)

        def step() -> None:
            x = self.table[tokens]
            for w, (keys, values) in zip(self.layers, caches, strict=True):
                if self.any_length and new > 1:
                    for tensor, dimension in ((x, 0), (keys, 2), (values, 2), (rope, 1), (at, 0)):
                        torch._dynamo.maybe_mark_dynamic(tensor, dimension)
                x = self.block(s, w, x, keys, values, rope, at)
            tokens[last] = self.head(x[last], self.norm_weight, self.table)

        return step

    def milliseconds(self, batch: int, context: int, new: int = 1) -> float:
        with torch.no_grad():
            return replayed_milliseconds(self.make_step(batch, context, new))


def replayed_milliseconds(work: Callable[[], object]) -> float:
    """Returns the median of seven rounds of a CUDA graph. A round has ten replays, or fewer if it would pass 25 ms."""
    for _ in range(2):
        work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()

    def measure(replays: int) -> float:
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(replays):
            graph.replay()
        stop.record()
        stop.synchronize()
        return float(start.elapsed_time(stop)) / replays

    replays = min(math.ceil(25 / measure(1)), 10)
    return statistics.median(measure(replays) for _ in range(7))


def milliseconds_a_step(folder: Path, batch: int, context: int, new: int = 1) -> float:
    return Baseline(folder).milliseconds(batch, context, new)
