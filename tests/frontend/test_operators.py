"""The importers' operators against PyTorch and ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from models import Plain, fixed, imported, save_pt2, traced
from onnx import parser
from torch import nn

from mpkc.errors import UnsupportedError
from mpkc.frontend.onnx.importer import import_onnx
from mpkc.frontend.torch.pt2 import import_pt2


def test_aten_operators_match_pytorch(tmp_path):
    def everything(self, x):
        ranks = torch.arange(1, 19, 3)
        grid = x.view(2, 3, 2)
        return [
            *(f(x) for f in (F.silu, F.gelu, F.relu, F.relu6, F.leaky_relu, torch.square, torch.floor, torch.erf)),
            *(F.gelu(x, approximate="tanh"), x.clamp(min=-0.3), x.clamp(-1, 0.5), x.abs().rsqrt(), 2 - x, x**3),
            *(torch.add(x, x[0], alpha=3), torch.sub(x, 1, alpha=2), x.maximum(-x), x.minimum(x * x), x.abs().log()),
            *((ranks - 9) // 4, (ranks - 9) % 4, torch.div(ranks - 9, 4, rounding_mode="trunc"), ranks / 4),
            *((x > 0) & (x < 1), (x >= 0) | (x <= -1), ~(x == x[0]), x != x[1], (x > 0) + (x > 1), (x > 1).any(1)),
            *(x.mean(), x.sum(0), x.amax(1, True), x.cumsum(1), x.softmax(0), (x > 0).sum(1), x.diff(2, 1, x)),
            *(ranks.softmax(0, torch.float32), (x > 0).softmax(1, torch.float32), (x > 0).log_softmax(1, x.dtype)),
            *(x.tril(1), x.triu(2), x[:, None].expand(-1, 3, -1), (x * 3).long()),
            *(x.t(), x.T, grid.permute(2, 0, 1), grid.flatten(0, 1), x.unflatten(-1, (3, 2)), x[:, None].squeeze(1)),
            *(x[-1], x[:, 1::2], x[:, -4:-1], x[:, ranks % 6], x[ranks % 2, ranks % 5], x.index_select(1, ranks % 4)),
            *(*x.split(4, 1), *x.split([1, 5], 1), *x.chunk(4, 1), torch.stack([x, -x], 1)),
            *(x.repeat_interleave(2, -1), torch.outer(x[0], x[1]), x @ x[0], x[:, 0] @ x, grid @ grid.transpose(1, 2)),
            *(torch.addmm(x[0], x.T, x, beta=2, alpha=3), F.layer_norm(grid, (3, 2)), F.rms_norm(x, (6,), x[0], 0.1)),
            *(torch.full((2,), 3), torch.full_like(x, 2), x.new_zeros(3), torch.ones(2, dtype=torch.bool)),
            *(torch.where(x > 0, x, 5.0), x.masked_fill(x < 0, 2), ranks.type_as(x), (x * 2).add_(1).relu_()),
            *(f(x) for f in (F.elu, F.selu, F.celu, F.softplus, F.mish, F.hardswish, F.hardsigmoid, F.logsigmoid)),
            *(x.sign(), x.round(), x.round(decimals=1), x.ceil(), x.trunc(), x.exp2(), x.fmod(0.3), x % 0.3, x // 0.3),
            *(x.log().isnan(), (x / 0).isinf(), (x / x.relu()).nan_to_num(1.0, 2.0, 3.0), x.lerp(-x, 0.3), x.expm1()),
            *(x.max(), *x.max(1), *x.min(0, True), x.amin(), x.argmax(), x.argmin(1), (x > -1).all(1), x.prod(0)),
            *(x.var(), x.var(1, False, True), x.std(0, correction=0), x.norm(), x.norm(1, 1), x.logsumexp(1)),
            *(x.log_softmax(1), F.normalize(x), x.flip(0, 1), x.roll(2, 1), x.roll(-1), x.repeat(2, 1, 2), x.mT),
            *(F.pad(x, (1, -2, 0, 1), value=3.0), F.pad(x, (2, 1), "reflect"), F.pad(x, (2, 1), "replicate")),
            *(F.pad(x, (-3, 4), "reflect"), F.pad(x, (5, -2), "reflect"), F.pad(x, (-6, 2), "replicate")),
            *(F.pad(x, (-2, 3), "circular"), (x > 0).diff(), x.relu().sum(1, dtype=torch.bool)),
            *(f(x.relu(), x.flip(1).relu()) for f in (torch.logical_xor, torch.logical_and, torch.logical_or)),
            *(x.relu().any(()), x.relu().all(()), x.relu().all(), x.sum(()), torch.einsum("ij,ij", x[:1], x.T[:, :1])),
            *(F.glu(x), *x.topk(2), *x.topk(1, 0, False), *x.sort(0, True), x.argsort(), x.histc(4, -1, 1)),
            *(x.index_add(1, ranks % 2, x), ranks.bincount(), (ranks % 2).nonzero(), x[:, ranks > 5]),
            *(x.gather(1, ranks.view(2, 3) % 6), x.scatter(1, ranks.view(2, 3) % 5, -x), F.one_hot(ranks % 4, 5)),
            *(grid[:, ranks % 3, ranks % 2], grid[None][:, ranks % 2, :, ranks % 2], x.narrow(1, -3, 2), *x.unbind()),
            *(x.index_copy(1, ranks[:2], x[:, :2] * 2), x.index_put((ranks[:2] % 2, ranks[:2]), x[0, :2])),
            *(torch.einsum("abc,adc->dab", grid, grid), torch.einsum("...b,c,ab", x, x[0], x)),
            *(torch.baddbmm(x[0, :3], grid, grid.mT, beta=2), F.group_norm(x[..., None], 2, x[0], x[1])),
            *(F.batch_norm(x, x[0], x[1].exp(), x[1], x[0]), x.addcmul(x, x, value=2), F.adaptive_avg_pool2d(grid, 1)),
            F.conv1d(grid, x.view(2, 3, 2), x[:, 0], padding=2, stride=2),
            F.conv2d(grid[None], grid[:, None], padding="same", groups=2),
            *(F.max_pool2d(grid[None], 2, 1, 1), F.avg_pool2d(grid[None], 2, 1, 1)),
            F.scaled_dot_product_attention(grid, grid, grid, attn_mask=ranks[:3, None] > 3),
            F.scaled_dot_product_attention(grid, grid[:1], grid[1:], is_causal=True, enable_gqa=True),
            F.scaled_dot_product_attention(grid, grid, grid, attn_mask=x[0, :3], scale=0.3),
        ]  # fmt: skip

    model = fixed(everything, torch.randn(2, 6))
    x = torch.randn(2, 6)
    program = import_pt2(save_pt2(model, tmp_path))
    for name, got, want in zip(program.output_names, traced(program, x.numpy()), model(x), strict=True):
        assert got.dtype == want.numpy().dtype, name
        np.testing.assert_allclose(got, want.numpy(), 1e-4, 1e-5, err_msg=name, strict=True)


def test_writes_reach_every_view_of_their_memory(tmp_path):
    def function(self, x):
        y = x * 2
        row, columns, copy = y[0], y.t()[1::2], y.clone()
        y.view(2, 2, 3)[:, 1].mul_(3)
        columns += 1
        y[:, 0], y[y > 2] = x[:, 5], -1.0
        y.split(4, 1)[1].zero_()
        y.to(torch.float32).add_(5)
        y.double().add_(7)
        x[1].neg_()
        return y, row, columns, copy, x + 0

    model, x = fixed(function, torch.randn(2, 6)), torch.randn(2, 6)
    for decompose in (False, True):
        got = traced(import_pt2(save_pt2(model, tmp_path, decompose)), x.numpy().copy())
        for result, want in zip(got, model(x.clone()), strict=True):
            np.testing.assert_allclose(result, want, 1e-6)


def ints(name, *values):
    return f"{name} = Constant<value_ints={list(values)}>()"


def rotary(pairs, attributes):
    tables = f"{ints('a', 0)} {ints('b', pairs)} {ints('c', 2)} s = Slice(x, a, b, c) t = Cos(s)"
    return f"{tables} y = RotaryEmbedding<{attributes}>(x, t, s)"


# Each maps x [2, 4, 6] to y.
ONNX_CASES = [
    *((18, f"y = {name}(x)") for name in ["Neg", "Exp", "Tanh", "Erf", "Sigmoid", "Relu", "Identity", "Dropout"]),
    (18, "a = Abs(x) b = Sqrt(a) c = Log(b) d = Reciprocal(b) e = Pow(a, x) f = Div(c, d) y = Sum(e, f, x)"),
    (18, "a = Sin(x) b = Cos(x) c = Max(a, b, x) d = Min(a, b) y = Sub(c, d)"),
    (18, "a = Sin(x) b = Greater(a, x) c = LessOrEqual(x, a) d = And(b, c) y = Where(d, a, x)"),
    (18, "a = Log(x) b = IsNaN(a) c = Less(a, x) d = Equal(a, x) e = Or(b, d) f = Where(c, a, x) y = Where(e, x, f)"),
    (18, "a = Floor(x) b = Abs(a) c = GreaterOrEqual(a, b) d = Not(c) y = CastLike(d, x)"),
    (18, f"a = Cast<to=7>(x) {ints('b', 2)} c = Div(a, b) d = Mod<fmod=0>(a, b) e = Add(c, d) y = Cast<to=1>(e)"),
    (18, 'a = Constant<value_float=0.5>() y = Clip(x, "", a)'),
    (18, "y = LeakyRelu<alpha=0.2>(x)"),
    (20, "y = Gelu(x)"),
    (20, 'y = Gelu<approximate="tanh">(x)'),
    (18, f"{ints('s', 0, -1, 2)} y = Reshape(x, s)"),
    (18, "y = Flatten<axis=-1>(x)"),
    (18, "y = Transpose(x)"),
    (18, f"{ints('a', -1, 1)} b = Unsqueeze(x, a) {ints('s', 1, 1, 2)} y = Expand(b, s)"),
    (11, "a = Unsqueeze<axes=[0, 2]>(x) y = Squeeze<axes=[2]>(a)"),
    (18, f"{ints('a', -1, 1)} {ints('b', -99, 99)} {ints('c', 2, 1)} {ints('d', -2, 2)} y = Slice(x, a, b, c, d)"),
    (18, f"{ints('a', -99)} {ints('b', -99)} {ints('c', 2)} {ints('d', -1)} y = Slice(x, a, b, c, d)"),
    (18, f"{ints('s', 1, 5)} a, b = Split<axis=2>(x, s) y = Concat<axis=-1>(b, a)"),
    (13, "a, y, b = Split<axis=-1>(x)"),
    (18, f"{ints('i', -1, 0, 2)} y = Gather<axis=1>(x, i)"),
    (18, "i = Constant<value=int64[3, 2] {1, 2, 0, -1, 1, 0}>() y = GatherND(x, i)"),
    (18, "k = Constant<value_int=1>() y = Trilu<upper=0>(x, k)"),
    (18, "k = Constant<value_int=-2>() y = CumSum<exclusive=0>(x, k)"),
    (13, "y = ReduceMean<axes=[0, -1], keepdims=0>(x)"),
    (18, f"{ints('a', 1)} b = ReduceSum(x, a) c = ReduceMax(x) y = Mul(b, c)"),
    (11, "y = Softmax(x)"),
    (13, "y = Softmax<axis=1>(x)"),
    (18, "a = Transpose<perm=[0, 2, 1]>(x) y = MatMul(x, a)"),
    (18, "a = Flatten<axis=2>(x) c = ReduceMax(a) y = Gemm<transA=1, alpha=2.0, beta=0.5>(a, a, c)"),
    (18, "s = Shape<start=1>(x) g = ConstantOfShape<value=float[1] {2}>(s) y = LayerNormalization<axis=1>(x, g, g)"),
    (23, "s = Shape<start=-1>(x) g = ConstantOfShape<value=float[1] {2}>(s) y = RMSNormalization<epsilon=0.5>(x, g)"),
    (18, "n = Size(x) a = Constant<value_int=1>() b = Constant<value_int=9>() r = Range(a, n, b) y = Cast<to=1>(r)"),
    (23, f"{ints('a', 0)} q = Unsqueeze(x, a) k = Sin(q) y = Attention<is_causal=1>(q, k, q)"),
    (23, rotary(1, "num_heads=3")),
    (23, rotary(1, "num_heads=1, rotary_embedding_dim=2, interleaved=1")),
    (23, rotary(3, "num_heads=1")),
    (23, rotary(3, "num_heads=1, interleaved=1")),
]  # fmt: skip


def write_onnx(folder, opset, body):
    model = parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}]> g (float[2, 4, 6] x) => (y) {{ {body} }}'
    )
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


@pytest.mark.parametrize(("opset", "body"), ONNX_CASES)
def test_onnx_operators_match_onnx_runtime(opset, body, tmp_path):
    path, x = write_onnx(tmp_path, opset, body), 2 * torch.randn(2, 4, 6).numpy()
    (want,) = onnxruntime.InferenceSession(path).run(None, {"x": x})
    np.testing.assert_allclose(traced(import_onnx(path), x)[0], want, 1e-4, 1e-5, strict=True)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("[odd] y = Hardmax(x)", r"Hardmax \(node 'odd'\)"),
        ("y = com.example.Relu(x)", r"com\.example\.Relu \(node 'y'\)"),
        ("[pool] y = MaxPool<kernel_shape=[2], round=1>(x)", r"MaxPool \(node 'pool'\).*'round' is 1"),
        ("a, y = MaxPool<kernel_shape=[2]>(x)", "output 'y' of MaxPool"),
        ("s = Cast<to=7>(x) [shaped] y = Reshape(x, s)", r"Reshape \(node 'shaped'\).*depends on the values"),
    ],
)
def test_an_unsupported_onnx_operator_is_named_with_its_node(body, message, tmp_path):
    with pytest.raises(UnsupportedError, match=message):
        imported(write_onnx(tmp_path, 18, body))


def test_weights_that_the_graph_computes_are_folded(tmp_path):
    def function(self, x):
        return F.linear(x, self.a.weight.tril() * 2, 1 + self.a.bias) + x @ self.a.weight * torch.arange(5)

    model, x = Plain(function, 5, a=nn.Linear(5, 5)), torch.randn(4, 5)
    graph = imported(save_pt2(model, tmp_path))
    (got,) = graph.evaluate({graph.ports[0].name: x.numpy()}).values()
    np.testing.assert_allclose(got, model(x), 1e-5, 1e-5)
