"""torch.compile(backend="mpkc") keeps eager's strides, aliasing and gradients, or says why it can't."""

import pytest
import torch
import torch.nn.functional as F
from models import fixed, save_pt2, traced
from random_functions import LAYOUTS, SHAPE, Case, assert_same, observe
from torch import nn
from torch.autograd import forward_ad

from mpkc.errors import FallbackWarning, UnsupportedError
from mpkc.frontend.torch.pt2 import import_pt2


@pytest.fixture(autouse=True)
def _on_the_device(arch):
    torch.compiler.reset()
    with torch.device("cpu" if arch == "host" else "cuda"):
        yield


def compiled(function, fallback=False, **settings):
    return torch.compile(function, backend="mpkc", options={"fallback": fallback}, **settings)


@pytest.mark.thorough(every=9)
@pytest.mark.parametrize("seed", range(18))
def test_a_random_function_behaves_as_in_eager_mode(seed):
    case = Case(seed)
    print(case.layouts, case.source)
    assert_same(observe(compiled(case.function()), *case.inputs()), observe(case.function(), *case.inputs()))


def test_results_keep_their_layouts_and_their_gradients():
    def function(x):
        hidden = (x * x).tanh()
        shared = hidden * 3
        torch.einsum("abcd->dcba", shared)[1].mul_(2)
        # The fake tensors of roll and logsigmoid have other strides than the real ones.
        others = x.roll(1, 1), F.logsigmoid(x), (x + 1)[1, :, :, 1:], x.sum(0).expand(3, -1, -1, -1)
        return hidden, hidden.detach(), shared[1:], shared.mT, x.detach(), x.data * 2, x[1], hidden, *others

    x = LAYOUTS["channels_last"](torch.randn(SHAPE)).requires_grad_()
    assert_same(observe(compiled(function), x), observe(function, x))


def test_backward_passes_are_separate_and_call_each_hook_once():
    def gradients(function):
        torch.manual_seed(0)
        x, y, unused = (torch.randn(3, requires_grad=True) for _ in range(3))
        calls = []
        x.register_hook(calls.append)
        with torch.enable_grad():
            first, second, _ = function(x, y.exp(), unused)
            first.sum().backward()
            second.sum().backward()
        return x.grad, y.grad, unused.grad, calls

    def function(x, y, unused):
        return x.sin(), y * y, (unused * 0).sqrt()

    torch.testing.assert_close(gradients(compiled(function)), gradients(function))


def test_a_dropout_that_is_off_returns_its_input_in_inference_mode():
    def function(x):
        with torch.inference_mode():
            y = x * 2
            return F.dropout(y, training=False), y

    dropped, y = compiled(function)(torch.ones(3))
    assert dropped is y
    assert y.tolist() == [2, 2, 2]


def test_strides_may_change_between_calls():
    def function(x):
        return x * 2, x[1:, 1]

    ours, wide = compiled(function, dynamic=True), torch.randn(3, 11)
    for x in (wide[:, :4], wide.view(-1)[2:20].view(3, 6)[:, :4], wide[:, 5:9]):
        assert_same(observe(ours, x), observe(function, x))


def test_inputs_may_start_or_stop_sharing_memory():
    def function(total, x, weight):
        total.add_(1)
        return (total + x) * weight, x[1:]

    def calls(function):
        memory = torch.arange(64.0).view(4, 16)
        weight = nn.Parameter(memory[3, :4], requires_grad=False)
        places = [(memory[0, :4], memory[1, :4]), (memory[0, :4], memory[0, 2:6]), (memory[3, :4], memory[1, :4])]
        return [observe(function, total.detach(), x.detach(), weight)["values"] for total, x in places], memory

    with pytest.warns(FallbackWarning, match="shares its memory"):
        torch.testing.assert_close(calls(compiled(function, fallback=True)), calls(function))

    second = compiled(lambda a, b: (a[1:], b[1:]))
    a, b = torch.zeros(4), torch.ones(4)
    second(a, a.view(4))
    assert second(a, b)[1].tolist() == [1, 1, 1]


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -gradient


def write_with_gradient(x, state):
    state.add_(x)
    return (x > 0,)


def view_without_gradient(x, state):
    y = x * 2
    with torch.no_grad():
        return y, y[1:]


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (write_with_gradient, "in place and needs gradients"),
        (view_without_gradient, "view made under torch.no_grad"),
        (lambda x, state: (Reversed.apply(x), x + 1), "gradient is not that of its base"),
        (lambda x, state: (torch.vmap(torch.sin)(x),), "torch.func"),
        (lambda x, state: ((x * 2).unsqueeze_(0),), "unsqueeze_"),
    ],
)
def test_what_the_backend_cannot_follow_is_refused(function, cause):
    with torch.enable_grad(), pytest.raises(UnsupportedError, match=cause):
        compiled(function)(torch.randn(3, requires_grad=True), torch.zeros(3))


def test_derivatives_that_would_be_lost_are_not():
    x = torch.randn(3, requires_grad=True)
    ours = compiled(lambda x: Reversed.apply(x).sin())
    with torch.enable_grad():
        torch.testing.assert_close(torch.autograd.grad(ours(x).sum(), x)[0], -x.cos())
        with pytest.raises(RuntimeError, match="create_graph"):
            torch.autograd.grad(ours(x).square().sum(), x, create_graph=True)
    with forward_ad.dual_level(), pytest.warns(FallbackWarning, match="forward-mode"):
        result = compiled(lambda x: x.sin(), fallback=True)(forward_ad.make_dual(x.detach(), torch.ones(3)))
        torch.testing.assert_close(forward_ad.unpack_dual(result).tangent, x.cos())


@pytest.mark.parametrize("equation", ["ij->ji", "...i", "ij->j"])
def test_a_pt2_file_writes_through_an_einsum_only_if_that_is_a_view(equation, tmp_path):
    def function(self, x):
        y = x * 2
        torch.einsum(equation, y)[1].add_(1)
        return y

    with torch.device("cpu"):
        x = torch.randn(2, 3)
        (got,) = traced(import_pt2(save_pt2(fixed(function, x), tmp_path)), x.numpy())
        torch.testing.assert_close(torch.tensor(got), function(None, x))
