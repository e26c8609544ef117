"""Gives the kernel's results their gradients. The kernel keeps nothing, so a backward pass runs the graph again."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch

from mpkc.errors import InternalError, UnsupportedError
from mpkc.frontend.torch.dry_run import Layout


class Place(NamedTuple):
    """Names an argument of the graph or a tensor that it returns, so that it can be found in another run."""

    number: int
    is_argument: bool = False
    base_layout: Layout | None = None  # If this is set, the place is the base of the returned view.

    def find(self, arguments: Sequence[Any], returned: Sequence[Any]) -> Any:
        tensor = (arguments if self.is_argument else returned)[self.number]
        if self.base_layout is None:
            return tensor
        if tensor._base is None or Layout.of(tensor._base) != self.base_layout:
            raise InternalError(f"the base of output {self.number} has other strides than its fake tensor had")
        return tensor._base


class Recipe(NamedTuple):
    """Says how one result is differentiated.

    Its sources are the arguments and the other results that it is computed from, with no result in between. So
    autograd sees the same dependencies among the caller's tensors as in eager mode.
    """

    module: Any
    result: Place
    sources: tuple[Place, ...]


def attach(recipe: Recipe, arguments: Sequence[Any], result: Any, sources: Sequence[Any]) -> Any:
    """Gives `result` a grad_fn that leads to `sources`."""
    return _Recomputed.apply(recipe, arguments, [result], *sources)


def has_custom_function(module: Any) -> bool:
    graphs = [part.graph for part in module.modules() if isinstance(part, torch.fx.GraphModule)]
    targets = (node.target for graph in graphs for node in graph.nodes)
    return any(target is torch.ops.higher_order.autograd_function_apply for target in targets)


def once_differentiable(run: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo traces a custom autograd.Function's backward without gradients, which would drop second derivatives."""

    def refuse_graph(_: Any) -> None:
        if torch.is_grad_enabled():
            raise _SecondDerivativeError(
                "create_graph=True can't pass a custom autograd.Function that torch.compile has traced; "
                "wrap its call in torch.compiler.disable"
            )

    def guarded(*arguments: Any) -> Any:
        results = run(*arguments)
        for result in results:
            if getattr(result, "grad_fn", None) and not any(result is argument for argument in arguments):
                result.grad_fn.register_prehook(refuse_graph)
        return results

    return guarded


class _SecondDerivativeError(UnsupportedError, RuntimeError):
    """It is a RuntimeError, as autograd's own refusals are."""


class _Recomputed(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, recipe: Recipe, arguments: Sequence[Any], results: list[Any], *sources: Any) -> Any:
        """The result comes in a list, because autograd would turn an input that is returned into a view."""
        (result,) = results
        device = result.device.type
        context.recipe = recipe
        context.autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        context.numbers = [None if torch.is_tensor(argument) else argument for argument in arguments]
        context.required_grad = [getattr(argument, "requires_grad", False) for argument in arguments]
        context.save_for_backward(*(argument if torch.is_tensor(argument) else None for argument in arguments))
        context.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, ...]:
        recipe = context.recipe
        if gradient is None:
            return (None,) * (3 + len(recipe.sources))
        creates_graph = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast(*context.autocast, cache_enabled=False):
            saved = zip(context.saved_tensors, context.numbers, context.required_grad, strict=True)
            arguments = [
                number if tensor is None else _stand_in(tensor, requires_grad, creates_graph)
                for tensor, number, requires_grad in saved
            ]
            returned = recipe.module(*arguments)
        sources = [place.find(arguments, returned) for place in recipe.sources]
        with ExitStack() as hooks:
            # A gradient that reaches another result continues through that result's grad_fn, so it must stop here.
            for source in sources:
                if source.grad_fn:
                    hooks.enter_context(source.grad_fn.register_prehook(partial(_without, source.output_nr)))
            result = recipe.result.find(arguments, returned)
            gradients = torch.autograd.grad(result, sources, gradient, create_graph=creates_graph, allow_unused=True)
        return None, None, None, *gradients


def _stand_in(tensor: Any, requires_grad: bool, creates_graph: bool) -> Any:
    """A new tensor keeps the inner backward pass from the caller's hooks. Second derivatives need its history."""
    if creates_graph and requires_grad and tensor.requires_grad:
        return torch.ops.aten.alias(tensor)
    return tensor.detach().requires_grad_(requires_grad)


def _without(number: int, gradients: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(None if i == number else gradient for i, gradient in enumerate(gradients))
