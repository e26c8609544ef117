"""The backend of `torch.compile(module, backend="mpkc")`, which PyTorch finds by its entry point."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from mpkc.backend.kernel import Kernel
from mpkc.errors import FallbackWarning, InputError, MpkcError, UnsupportedError

MOST_KERNELS = 32  # of one graph whose sizes are dynamic


def backend(
    module: Any, example_inputs: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """A `mode` is Inductor's, and is ignored. The options are `workers`, and `fallback`: False raises instead."""
    if unknown := set(options or ()) - {"workers", "fallback"}:
        raise InputError(f"the backend's options are 'workers' and 'fallback', not {sorted(unknown)}")
    return _Graph(module, **(options or {})).run


class _Graph:
    """Builds a kernel at the first call with each set of sizes."""

    def __init__(self, module: Any, workers: int | None = None, fallback: bool = True) -> None:
        self.module, self.workers, self.fallback = module, workers, fallback
        self.kernels: dict[tuple[Any, ...], Callable[[Sequence[Any]], Any]] = {}
        self.has_warned = False
        # Dynamo's guards fix all else. It passes a float that varies as a tensor.
        nodes = [node for node in module.graph.nodes if node.op == "placeholder"]
        values = [node.meta.get("example_value", node.meta.get("val")) for node in nodes]
        self.floats = [i for i, node in enumerate(nodes) if _is_wrapped_float(node, values[i])]
        self.numbers = [i for i, value in enumerate(values) if not isinstance(value, torch.Tensor)]
        self.resized = [
            i
            for i, value in enumerate(values)
            if i not in self.numbers and not all(type(n) is int for n in value.shape)
        ]
        self.is_static = not (self.floats or self.numbers or self.resized)

    def run(self, *arguments: Any) -> Any:
        key = () if self.is_static else self._key(arguments)
        if (kernel := self.kernels.get(key)) is None:
            kernel = self.kernels[key] = self._build(arguments)
        return kernel(arguments)

    def _key(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        numbers = [arguments[i] for i in self.numbers] + [arguments[i].item().hex() for i in self.floats]
        return *(getattr(own, "shape", own) for own in numbers), *(arguments[i].shape for i in self.resized)

    def _build(self, arguments: Sequence[Any]) -> Callable[[Sequence[Any]], Any]:
        try:
            if len(self.kernels) >= MOST_KERNELS:
                raise UnsupportedError(
                    f"it has met {MOST_KERNELS} sets of sizes, and each needs a build; pad the inputs"
                )
            return Kernel(self.module, arguments, self.floats, self.workers).run
        except Exception as error:  # nothing has run yet, so PyTorch can take over from any failure
            if not self.fallback:
                raise
            if not self.has_warned:
                reason = error if isinstance(error, MpkcError) else f"a fault in mpkc: {error!r}"
                warnings.warn(f"mpkc leaves a graph to PyTorch: {reason}", FallbackWarning, stacklevel=1)
            self.has_warned = True
            return lambda given: self.module(*given)


def _is_wrapped_float(node: Any, value: Any) -> bool:
    is_scalar = isinstance(value, torch.Tensor) and (value.ndim, value.dtype) == (0, torch.float64) and value.is_cpu
    return is_scalar and all(user.target == "item" for user in node.users)
