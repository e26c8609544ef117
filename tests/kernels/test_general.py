"""General tensor programs, against ONNX Runtime, PyTorch and NumPy."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from commands import fail, succeed
from hypothesis import given, settings
from hypothesis import strategies as st
from models import TOLERANCE, fixed, randomise, save_pt2, worst_error
from random_graphs import RandomGraph
from torch import nn

import mpkc
from mpkc.artifact.summary import summarise
from mpkc.errors import InputError
from mpkc.frontend import import_model
from mpkc.ir import expression, index
from mpkc.pipeline import make_general_plan
from mpkc.target import Target


@settings(max_examples=300)
@given(st.lists(st.tuples(st.sampled_from("+/%"), st.integers(1, 12), st.integers(-6, 12), st.booleans()), max_size=7))
def test_an_index_keeps_its_value_and_bounds_as_it_simplifies(steps):
    variables = index.variable("a", 24), index.variable("b", 6)
    values = dict(zip(variables, np.ix_(range(24), range(6)), strict=True))
    pairs = list(values.items())
    for operator, size, factor, swap in steps:
        (a, x), (b, y) = pairs[-2:][:: -1 if swap else 1]
        shift = -min((x * size + y * factor).min(), 0)
        total = index.total([(a, size), (b, factor)], int(shift)), x * size + y * factor + shift
        pairs.append(
            {"+": total, "/": (index.quotient(a, size), x // size), "%": (index.remainder(a, size), x % size)}[operator]
        )
        expr, want = pairs[-1]
        assert np.all(expression.evaluate(expr, values, None) == want)
        assert expr.bounds[0] <= want.min() <= want.max() <= expr.bounds[1]


@pytest.mark.parametrize("seed", range(60))
def test_the_operators_of_a_random_graph_mean_what_onnx_runtime_computes(seed, tmp_path):
    graph, dtype = RandomGraph(seed, 4 + seed % 20), "fp32" if seed % 3 == 0 else "bf16"
    path, want = graph.save(tmp_path)
    if (imported := import_model(str(path), None, {}, {}, False, dtype)).graph.is_general:
        got = make_general_plan(imported.graphs, Target("host", 1 + seed), dtype).graph.evaluate(graph.feeds)
    else:
        got = imported.graph.evaluate(graph.feeds)
    for name in want:
        np.testing.assert_allclose(got[name].reshape(want[name].shape), want[name], 1e-3, 1e-4, err_msg=name)


@pytest.mark.parametrize("seed", range(1000, 1004))
@pytest.mark.thorough(every=3)
def test_a_random_graph_runs_as_in_onnx_runtime_under_any_delays(seed, compile_model, tmp_path):
    graph, dtype = RandomGraph(seed, 30), ("fp32", "fp16")[seed % 2]
    path, want = graph.save(tmp_path)
    launch = "jit" if seed % 4 == 3 else "aot"
    folder = compile_model(path, tmp_path / "out", dtype=dtype, workers=3 + seed % 5, launch=launch)
    got, again = (mpkc.load(folder, jitter_seed=jitter, fill="nan").run(graph.feeds) for jitter in (0, seed))
    for name in want:
        np.testing.assert_allclose(
            got[name], want[name], *(2 * [1e-4 if dtype == "fp32" else 2e-2]), err_msg=name, strict=True
        )
        assert got[name].tobytes() == again[name].tobytes()


def run_both(model, compile_model, folder, **options):
    ours = mpkc.load(compile_model(save_pt2(model, folder), folder / "out", **options), fill="nan")
    got = ours.run(dict(zip(ours.inputs, model.example(), strict=True)))
    return zip(got.values(), model(*model.example()), strict=True)


def test_every_function_and_reduction_in_the_kernel(compile_model, tmp_path):
    def function(self, x, n, flags):
        unit, wide = x.tanh(), x.repeat(1, 40)
        real = [f(unit) for f in (torch.asin, torch.acos, torch.atanh, torch.log1p, torch.tan, torch.expm1, torch.sinh)]
        real += [f(x) for f in (torch.atan, torch.asinh, torch.cosh, torch.floor, torch.ceil, torch.round, torch.trunc)]
        real += [(x.abs() + 1).acosh(), x % 0.7, x.fmod(-0.7), x // 0.7, x.abs() ** x, x.sign(), x.isnan().float()]
        real += [x // (x.roll(1) * torch.inf), (x.sign() * -3e38) // 2e38]
        odd = n * 2 + 1
        whole = [
            n // odd.roll(1),
            n % odd.roll(1),
            n.fmod(odd.roll(1)),
            n.div(odd.roll(1), rounding_mode="trunc"),
            n.abs() ** 3,
        ]
        whole += [n.maximum(-n), (x.nan_to_num(0, 0, 0) * 9).long(), n + torch.arange(70) ** 2 * 2**33, n.cumsum(1)]
        reduced = [wide.amax(1), wide.amin(1), wide.mean(1), (unit + 1).prod(1), x.logsumexp(1), x.var(1)]
        counted = [wide.argmax(1), n.argmin(1), n.amax(1), n.sum(1), flags.sum(1)]
        tests = [flags.any(0), flags.all(0), flags[0] ^ flags[1], (n > x).any(0)]
        return [torch.stack(results) for results in (real, whole, reduced, counted, tests)]

    x = torch.randn(3, 70)
    x[1, 5] = torch.nan
    model = fixed(function, x, torch.randint(-9, 9, (3, 70), dtype=torch.int32), torch.rand(3, 70) < 0.5)
    for got, want in run_both(model, compile_model, tmp_path, dtype="fp32"):
        np.testing.assert_allclose(got, want.numpy(), *([2e-4, 1e-6] if want.is_floating_point() else [0]), strict=True)


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_products_of_any_size_accumulate_in_float32(dtype, compile_model, tmp_path):
    def function(self, a, b, c, d):
        return (
            a @ b,
            c @ d.mT,
            c.mT @ c,
            self.linear(d),
            F.conv2d(d.view(1, 3, 35, 21), c.flatten()[:162].view(6, 3, 3, 3), None, 2, 1),
        )

    inputs = [torch.rand(shape).bfloat16().float() for shape in ((3, 8192), (8192, 5), (3, 17, 21), (3, 35, 21))]
    model = fixed(function, *inputs, linear=nn.Linear(21, 70))
    model.linear.weight.copy_(model.linear.weight.bfloat16())
    exact = model.double()(*(x.double() for x in inputs))
    for (got, _), want in zip(run_both(model.float(), compile_model, tmp_path, dtype=dtype), exact, strict=True):
        np.testing.assert_allclose(got, want, 5e-6, 2e-6)


def test_a_factor_counts_once_where_its_view_also_has_a_buffer(compile_model, tmp_path):
    def function(self, x, y, keys):
        turned, half, queries = (x * 2).t(), (y * 3)[:16], (keys * 0.25).transpose(0, 1)
        attended = F.scaled_dot_product_attention(queries, keys, keys)
        return self.a(turned), turned @ y, self.a(x[:16]) + half, half @ x + half, attended, self.a(queries)

    model = fixed(function, torch.randn(32, 32), torch.randn(32, 32), torch.randn(4, 4, 32), a=nn.Linear(32, 32))
    for got, want in run_both(model, compile_model, tmp_path, dtype="fp16"):
        assert worst_error(got, want) < TOLERANCE["fp16"]


def test_sorts_keep_equals_in_order_and_scatters_add_repeats(compile_model, tmp_path):
    def function(self, x, places):
        return (
            *x.sort(stable=True),
            *x.sort(dim=0, descending=True, stable=True),
            x.topk(3)[0],
            x.index_add(1, places, x),
        )

    x = torch.randint(-4, 5, (5, 37)).float()
    x[2, 7] = torch.nan
    for got, want in run_both(fixed(function, x, torch.randint(9, (37,))), compile_model, tmp_path, dtype="fp32"):
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(
    ("queries", "keys", "depth", "width"), [(1, 1100, 128, 128), (37, 150, 20, 200), (5, 3, 256, 9)]
)
def test_attention_under_any_mask(queries, keys, depth, width, compile_model, tmp_path):
    def function(self, q, k, v, mask, bias):
        capped = (q @ k[:, 1:].mT).tanh() * 3 + bias
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True), capped.softmax(-1) @ v[:, :1] + 1

    q, k, v = torch.randn(2, 4, queries, depth), torch.randn(2, 2, keys, depth), torch.randn(2, 2, keys, width)
    # Some rows see nothing, and long runs of keys are hidden from all.
    mask = (
        (torch.rand(2, 4, queries, keys) < 0.7)
        & (torch.arange(keys) % 500 < 140)
        & (torch.arange(4) > 0)[:, None, None]
    )
    model = fixed(function, q / 4, k, v, mask, torch.randn(queries, keys))
    for got, want in run_both(model, compile_model, tmp_path, dtype="fp16", workers=5):
        np.testing.assert_allclose(got, want, 1e-2, 1e-2)
    assert summarise(tmp_path / "out/graph.bin")["operators"]["masked_attention"] == 2


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 70}
        self.bert = randomise(transformers.BertModel(transformers.BertConfig(vocab_size=90, **sizes)))

    def forward(self, ids, mask):
        return self.bert(ids, mask).to_tuple()


def test_an_encoder_takes_the_sizes_that_it_was_compiled_for(arch, tmp_path):
    def example(batch, length):
        return torch.randint(90, (batch, length)), (
            torch.arange(length) < length - 2 * torch.arange(batch)[:, None]
        ).long()

    model, path, out = Encoder().eval(), tmp_path / "model.onnx", tmp_path / "out"
    axes = dict.fromkeys(("ids", "mask"), {0: "batch", 1: "length"})  # noqa: RUF024
    torch.onnx.export(model, example(2, 7), path, input_names=list(axes), dynamic_axes=axes, dynamo=False)
    assert "give --dim batch=N --dim length=N" in fail("compile", path, "-o", out)
    succeed("compile", path, "-o", out, "--dim", "batch=1,3", "--dim", "ids.1=7,30", "--dtype", "fp16", "--arch", arch)
    assert "ids [3, 30]" in succeed("inspect", out)

    ours = mpkc.load(out)
    for shapes in ours.shapes:
        ids, mask = example(*shapes["ids"])
        got = ours.run({"ids": ids, "mask": mask.int()}).values()
        assert max(map(worst_error, got, model(ids, mask))) < TOLERANCE["fp16"]
    assert len(ours.shapes) == 4
    for inputs, message in [
        ((ids + 90, mask), "index is out of range"),
        (example(2, 7), r"'ids' has the shape \[2, 7\], and the model was compiled for \[1, 7\] or"),
        ((ids, mask[:1]), r"'mask' has the shape \[1, 30\], and the model was compiled for \[3, 30\];"),
        ((ids.float(), mask), "'ids' must be int32 or int64"),
    ]:
        with pytest.raises(InputError, match=message):
            ours.run(dict(zip(ours.inputs, inputs, strict=True)))
    assert max(map(worst_error, ours.run({"ids": ids, "mask": mask}).values(), model(ids, mask))) < TOLERANCE["fp16"]


def test_a_negative_index_counts_from_the_end_only_where_it_does_in_pytorch(compile_model, tmp_path):
    places = torch.tensor([1, 2])
    model = fixed(
        lambda self, a, b: (self.table.weight[a] + self.table(b),), places, places.clone(), table=nn.Embedding(5, 4)
    )
    ours = mpkc.load(compile_model(save_pt2(model, tmp_path), tmp_path / "out"))
    (got,) = ours.run(dict(zip(ours.inputs, (-places, places), strict=True))).values()
    np.testing.assert_allclose(got, model(-places, places)[0])
    with pytest.raises(InputError, match="index is out of range"):
        ours.run(dict(zip(ours.inputs, (places, -places), strict=True)))


@pytest.mark.thorough
def test_a_large_mask_stays_finite_in_fp16(compile_model, tmp_path):
    def function(self, x):
        scores = self.linear(x)
        return (scores.masked_fill(scores > -9, -1e9).softmax(0),)

    model = fixed(function, torch.randn(4, 12), linear=nn.Linear(12, 3))
    ((got, want),) = run_both(model, compile_model, tmp_path, dtype="fp16")
    np.testing.assert_allclose(got, want, 1e-6)


def test_inputs_that_the_graph_changes_are_changed(compile_model, tmp_path):
    def function(self, a, b, n):
        old, before = a.clone(), a.sum(0)
        a.copy_(b.flip(0)), b.copy_(old)
        return (before + 7 // n,)

    model = fixed(function, torch.zeros(40, 30), torch.zeros(40, 30), torch.tensor(1))
    ours = mpkc.load(compile_model(save_pt2(model, tmp_path), tmp_path / "out"), jitter_seed=1)
    inputs = [torch.randn(40, 30), torch.randn(40, 30), torch.tensor(2)]
    copies = [x.clone() for x in inputs]
    (got,) = ours.run(dict(zip(ours.inputs, inputs, strict=True))).values()
    np.testing.assert_allclose(got, model(*copies)[0], 1e-5, 1e-5)
    torch.testing.assert_close(inputs, copies)
    with pytest.raises(InputError, match="divided by zero"):
        ours.run(dict(zip(ours.inputs, [*inputs[:2], torch.tensor(0)], strict=True)))
