"""Seeded PyTorch programs that mix number types on values far from one, and whose results are exact.

Every value is a multiple of 1/8 below 2^20, which float32 adds exactly, and the operands of a matmul are small
integers, which any 16-bit type holds. So a result differs only if a value was rounded that the program keeps, or kept
that the program rounds.
"""

from dataclasses import replace

import ml_dtypes
import numpy as np
import torch
from torch import nn

from mpkc.ir.rewrite import map_values
from mpkc.ir.values import Constant

WIDTH = 16
LIMIT = 60000  # fp16 holds it


class TypedProgram(nn.Module):
    def __init__(self, seed, length, half_types=(torch.bfloat16, torch.float16)):
        super().__init__()
        self.rng, self.half_types = np.random.default_rng(seed), half_types
        self.layer_types = self.pick([[torch.float32], [self.pick(half_types)], [torch.float32, *half_types]])
        self.layers, self.vectors = nn.ModuleList(), nn.ParameterList()
        kinds = [self.offset, self.difference, self.cast, self.compare, self.linear, self.linear, self.wrap]
        kinds += [self.center, self.mask, self.floor]
        # A step takes two of the values that exist by then.
        self.steps = [
            (self.pick(kinds)(), max(count - self.pick([1, 1, 2]), 0), self.pick(range(count)))
            for count in range(1, length + 1)
        ]
        if len(self.layer_types) > 1:
            self.steps.append((self.linear(half_types[0]), length, length))
        self.requires_grad_(False).eval()

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def grid(self, *shape):
        level = self.pick([0, 1000, 50000])
        return torch.tensor(level + self.rng.integers(-400, 400, shape) / 8, dtype=torch.float32)

    def example(self, rows=3):
        return (self.grid(rows, WIDTH),)

    def forward(self, x):
        values = [x]
        for step, first, second in self.steps:
            values.append(step(values[first], values[second]).clamp(-LIMIT, LIMIT))
        return values[-1], values[len(values) // 2] + 0.125

    def offset(self):
        index = len(self.vectors)
        self.vectors.append(self.grid(WIDTH))
        return lambda x, _: x - self.vectors[index]

    def difference(self):
        return lambda x, y: x - y + 0.125

    def cast(self):
        dtype = self.pick(self.half_types)
        return lambda x, y: x.to(dtype).float() - y

    def compare(self):
        dtype, threshold = self.pick(self.half_types), self.pick([1001.3, 50002.3, 3.3])
        return lambda x, y: torch.where(x.to(dtype) >= threshold, x, y)

    def floor(self):
        return lambda x, y: x.floor() - y

    def center(self):
        return lambda x, _: x - x.amax(-1, keepdim=True)

    def mask(self):
        least = torch.finfo(torch.float32).min
        return lambda x, y: torch.where((x + (y > x) * least) > least / 2, x, y)

    def wrap(self):
        dtype, factor = self.pick([(torch.int32, 1103515245), (torch.int16, 77), (torch.uint8, 19), (torch.int8, 3)])
        return lambda x, y: (x.long().to(dtype) * factor).long().remainder(1000) + y

    def linear(self, dtype=None):
        dtype, index = dtype or self.pick(self.layer_types), len(self.layers)
        layer = nn.Linear(WIDTH, WIDTH, dtype=dtype)
        layer.weight.data = torch.tensor(self.rng.integers(-1, 2, (WIDTH, WIDTH))).to(dtype)
        layer.bias.data = self.grid(WIDTH) if dtype == torch.float32 else torch.ones(WIDTH, dtype=dtype)
        self.layers.append(layer)
        if dtype == torch.float32 and len(self.layer_types) > 1:
            # Beside 16-bit layers, one in float32 must keep the digits of its operands too.
            return lambda x, y: self.layers[index](x) - y
        return lambda x, y: self.layers[index]((x - (x / 8).floor() * 8).floor().to(dtype)).float() + y


def evaluate_as_stored(graph, feeds):
    """What the Graph gives if each buffer rounds as its element does, which needs no build."""
    half = {"bf16": ml_dtypes.bfloat16, "fp16": np.float16, "fp32": np.float32}[graph.dtype]

    def rounded(array):
        with np.errstate(over="ignore"):
            return np.asarray(array).astype(np.float32).astype(half).astype(np.float64)

    def with_rounded_weight(piece):
        return replace(piece, weight=replace(piece.weight, source=lambda: rounded(piece.weight.read())))

    def as_stored(value):
        if not isinstance(value, Constant) or value.kind == "table":
            return value
        return replace(value, pieces=tuple(map(with_rounded_weight, value.pieces)))

    class Rounding:
        def __init__(self, operator):
            self.operator = map_values(operator, as_stored)

        def __getattr__(self, name):
            return getattr(self.operator, name)

        def evaluate(self, values, feeds):
            result = self.operator.evaluate(values, feeds)
            is_16_bit = self.output.element == "model" and self.output in self.operands()
            return rounded(result) if is_16_bit and not getattr(self.operator, "argmax", False) else result

    return graph.with_operators(map(Rounding, graph.operators)).evaluate(feeds)
