"""Mixtures of experts in PyTorch, in the spellings that exports have."""

import torch
import torch.nn.functional as F
from models import Decoder, Plain, randomise
from torch import nn

MIN_MARGIN = 0.02  # of a router's choice, for fp16 to make the same one


class Experts(nn.Module):
    def __init__(self, count=5, chosen=2, hidden=20, width=48, spelling="gathered", sigmoid=False, bias=False):
        super().__init__()
        self.count, self.chosen, self.spelling, self.sigmoid = count, chosen, spelling, sigmoid
        self.router = nn.Linear(width, count)
        self.gate, self.up = (nn.Parameter(torch.empty(count, hidden, width)) for _ in "gu")
        self.down = nn.Parameter(torch.empty(count, width, hidden))
        self.up_bias, self.down_bias = (nn.Parameter(torch.empty(count, n)) if bias else None for n in (hidden, width))
        self.choice_bias = nn.Parameter(torch.empty(count)) if sigmoid else None

    def keys(self, x):
        return self.router(x).sigmoid() + self.choice_bias if self.sigmoid else self.router(x)

    def route(self, x):
        if self.sigmoid:
            scores = self.router(x).sigmoid()
            experts = (scores + self.choice_bias).topk(self.chosen).indices
            return 2.5 * scores.gather(-1, experts) / scores.gather(-1, experts).sum(-1, keepdim=True), experts
        logits, experts = self.router(x).topk(self.chosen)
        return logits.softmax(-1), experts

    def expert(self, which, x):
        def linear(weight, bias, x):
            product = x @ weight[which].T if isinstance(which, int) else (weight[which] @ x[..., None])[..., 0]
            return product if bias is None else product + bias[which]

        hidden = F.silu(linear(self.gate, None, x)) * linear(self.up, self.up_bias, x)
        return linear(self.down, self.down_bias, hidden)

    def forward(self, x):
        rows = x.reshape(-1, x.shape[-1])
        return getattr(self, self.spelling)(rows, *self.route(rows)).reshape(x.shape)

    def gathered(self, x, weights, experts):
        return (self.expert(experts, x[:, None]) * weights[..., None]).sum(1)

    def masked(self, x, weights, experts):
        return sum(self.expert(i, x) * (weights * (experts == i)).sum(-1, keepdim=True) for i in range(self.count))

    def unrolled(self, x, weights, experts, numbers=None):
        total = torch.zeros_like(x)
        for i in range(self.count) if numbers is None else numbers:
            rows, slots = torch.where(experts == i)
            total = total.index_add(0, rows, self.expert(i, x[rows]) * weights[rows, slots, None])
        return total

    def baked(self, x, weights, experts):
        return self.unrolled(x, weights, experts, experts.unique().tolist())

    def sliced(self, x, weights, experts):
        numbers, order = experts.flatten().sort()
        ends = (numbers[:, None] <= torch.arange(self.count)).sum(0)
        rows = x[order // self.chosen]
        parts = [self.expert(i, rows[ends[i - 1] if i else 0 : ends[i]]) for i in range(self.count)]
        return (torch.cat(parts)[order.argsort()].view(-1, self.chosen, x.shape[-1]) * weights[..., None]).sum(1)


def block(kind=Experts, **options):
    return Plain(lambda self, x: x + self.experts(x), 48, experts=kind(**options))


class SparseDecoder(Decoder):
    """Its first layer has a shared expert, and biases. Neither count of experts is a power of two."""

    def __init__(self):
        super().__init__()
        self.layers[0].experts = Experts(7, 3, hidden=20, bias=True)
        self.layers[1].experts = Experts(37, 2, hidden=148)
        randomise(self)

    def mlp(self, layer, x):
        return layer.experts(x) + super().mlp(layer, x) if layer is self.layers[0] else layer.experts(x)

    def routed(self, tokens):
        """The positions where a router is close to a tie, and each layer's choices."""
        ranked = []

        def note(experts, inputs, _):
            ranked.append(experts.keys(inputs[0]).topk(experts.chosen + 1))

        with self.layers[0].experts.register_forward_hook(note), self.layers[1].experts.register_forward_hook(note):
            self.logits(tokens)
        margins = torch.stack([keys[..., -2] - keys[..., -1] for keys, _ in ranked])
        return margins.amin(0) < MIN_MARGIN, [experts[..., :-1] for _, experts in ranked]

    def tokens_without_ties(self, *shape):
        tokens = torch.randint(self.design.vocabulary, shape)
        while (ties := self.routed(tokens)[0]).any():
            tokens = torch.where(ties, torch.randint(self.design.vocabulary, shape), tokens)
        return tokens.tolist()
