"""Random PyTorch functions that are rich in views, writes and `detach`, and what a caller can observe of them."""

import random

import torch

# In each template, `a` and `b` stand for earlier tensors.
COMPUTED = [
    "{a} * 1.5",
    "{a}.tanh()",
    "{a} * {b}",
    "{a} + {b}.sin()",
    "{a}.sum(0)",
    "{a}.softmax(-1)",
    "{a} @ {b}.mT",
    "{a}.clone()",
    "{a}.flip(0)",
    "torch.cat([{a}, {b}])",
    "torch.where({a} > 0, {a}, {b})",
    "torch.nn.functional.layer_norm({a}, {a}.shape[-1:])",
    "torch.zeros_like({a})",
    "{a}.roll(0, 0)",
]
VIEWS = [
    "{a}.transpose(0, -1)",
    "{a}.movedim(0, -1)",
    "{a}[1:]",
    "{a}[..., ::2]",
    "{a}[:, -1]",
    "{a}[None]",
    "{a}.expand(2, *{a}.shape)",
    "{a}.view({a}.shape)",
    "{a}.reshape(-1)",
    "{a}.flatten(1)",
    "{a}.contiguous()",
    "{a}.contiguous(memory_format=torch.channels_last)",
    "{a}.float()",
    "{a}.detach()",
    "{a}.detach()",
    "{a}.chunk(2, -1)[1]",
    "{a}.unbind(0)[1]",
    "torch.einsum('i...->...i', {a})",
    "torch.broadcast_tensors({b}, {a})[1]",
    "torch.nn.functional.dropout({a}, 0.5, False)",
]
WRITES = ["{a}.mul_(0.5)", "{a}.add_({b}.cos())", "{a}.copy_({b} + 1)", "{a}.clamp_(min=-0.3)"]
SHAPE = (2, 3, 2, 4)
LAYOUTS = {
    "contiguous": lambda x: x,
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.mT.contiguous().mT,
    "sliced": lambda x: torch.cat([x, x], -1)[..., 3:7],
    "offset": lambda x: torch.stack([x, x])[1],
    "expanded": lambda x: x[:1].expand(x.shape),
}


class Case:
    """A function of two tensors. With gradients it writes only to its own tensors, and else to its inputs too."""

    def __init__(self, seed, steps=10, outputs=5):
        self.seed, draw = seed, random.Random(seed)
        self.requires_grad = [seed % 2 == 1, seed % 4 == 1]
        self.layouts = draw.choices(list(LAYOUTS), k=2)
        lines = ["t2 = t0 * t1"]
        while len(lines) < steps:
            template = draw.choice(draw.choices([COMPUTED, VIEWS, WRITES], [3, 6, 2])[0])
            a, b = (f"t{max(draw.choices(range(len(lines) + 2), k=2))}" for _ in "ab")
            line = f"t{len(lines) + 2} = {template.format(a=a, b=b)}"
            if self._is_valid([*lines, line]):
                lines.append(line)
        self.source = _source(lines, [len(lines) + 1, *draw.choices(range(len(lines) + 2), k=outputs - 1)])

    def _is_valid(self, lines):
        inputs = self.inputs()
        try:
            with torch.enable_grad():
                results = _function(_source(lines, range(len(lines) + 2)))(*inputs)
                if any(self.requires_grad):
                    sum(result.sum() for result in results).backward()
        except (RuntimeError, IndexError, ValueError):
            return False
        writes_input = [x._version and (any(self.requires_grad) or 0 in x.stride()) for x in inputs]
        return 0 < results[-1].numel() < 500 and not any(writes_input)

    def function(self):
        return _function(self.source)

    def inputs(self):
        torch.manual_seed(self.seed)
        tensors = [LAYOUTS[layout](torch.randn(SHAPE)).detach() for layout in self.layouts]
        return [x.requires_grad_(flag) for x, flag in zip(tensors, self.requires_grad, strict=True)]


def _source(lines, returned):
    body = [*lines, "return " + "".join(f"t{number}, " for number in returned)]
    return "def function(t0, t1):\n" + "".join(f"    {line}\n" for line in body)


def _function(source):
    exec(source, names := {"torch": torch})
    return names["function"]


def observe(function, *inputs):
    """Calls the function, and gives all that must be the same under torch.compile. The inputs count as tensors too."""
    with torch.enable_grad():
        tensors = [*inputs, *function(*inputs)]
        seen = {
            "values": [tensor.detach().clone() for tensor in tensors],
            # The stride of an axis with one element addresses nothing.
            "strides": [[step for size, step in zip(x.shape, x.stride(), strict=True) if size > 1] for x in tensors],
            "offsets": [tensor.storage_offset() for tensor in tensors],
            "requires_grad": [tensor.requires_grad for tensor in tensors],
            "same object": _firsts([id(tensor) for tensor in tensors]),
            "same memory": _firsts([tensor.untyped_storage().data_ptr() for tensor in tensors]),
            "same base": _firsts([id(tensor if tensor._base is None else tensor._base) for tensor in tensors]),
            "written": [tensor._version > 0 for tensor in inputs],
        }
        variables = [tensor for tensor in tensors if tensor.requires_grad]
        if variables:
            loss = sum((x * _ramp(x)).sin().sum() for x in variables)
            seen["gradients"] = torch.autograd.grad(loss, variables, create_graph=True)
            penalty = sum(gradient.square().sum() for gradient in seen["gradients"])
            seen["second gradients"] = torch.autograd.grad(penalty, [x for x in inputs if x.requires_grad])
    return seen


def _ramp(like):
    return torch.linspace(0.2, 1, like.numel()).view(like.shape)


def _firsts(keys):
    return [keys.index(key) for key in keys]


def assert_same(got, want):
    assert got.keys() == want.keys()
    for name in want:
        if name in ("values", "gradients", "second gradients"):
            for ours, eager in zip(got[name], want[name], strict=True):
                tolerance = 1e-3 * (1 + max(eager.detach().double().abs().flatten().tolist(), default=0))
                torch.testing.assert_close(ours, eager, rtol=0, atol=tolerance, msg=f"the {name} differ")
        else:
            assert got[name] == want[name], name
