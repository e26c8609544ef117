"""Implements `torch.compile(module, backend="mpkc")`. PyTorch finds this backend by its entry point."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from mpkc import _runtime
from mpkc.backend.gradients import has_custom_function, once_differentiable
from mpkc.backend.kernel import Kernel
from mpkc.errors import FallbackWarning, InputError, MpkcError, UnsupportedError
from mpkc.frontend.torch.dynamo import capture
from mpkc.support.arguments import as_flag, as_named, require_range

MAX_KERNELS = 32  # A graph with dynamic sizes is compiled at most this many times.


def backend(
    module: Any, example_inputs: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """Ignores Inductor's `mode`. The options are `workers` and `fallback`; `fallback=False` raises instead."""
    options = as_named("options", options)
    if unknown := set(options) - {"workers", "fallback"}:
        raise InputError(f"the backend's options are 'workers' and 'fallback', not {sorted(unknown)}")
    if (workers := options.get("workers")) is not None:
        workers = require_range("workers", workers, 1, _runtime.MAX_WORKERS)
    run = _Graph(module, workers, as_flag("fallback", options.get("fallback", True))).run
    return once_differentiable(run) if has_custom_function(module) else run


class _Graph:
    """Builds a kernel at the first call with each set of sizes and strides."""

    def __init__(self, module: Any, workers: int | None, fallback: bool) -> None:
        self.module, self.workers, self.fallback = module, workers, fallback
        self.kernels: dict[tuple[Any, ...], Callable[[Sequence[Any]], Any]] = {}
        self.has_warned = False
        # Dynamo's guards fix everything else. Dynamo passes a float that varies as a tensor.
        nodes = [node for node in module.graph.nodes if node.op == "placeholder"]
        values = [node.meta.get("example_value", node.meta.get("val")) for node in nodes]
        self.floats = [i for i, node in enumerate(nodes) if _is_wrapped_float(node, values[i])]
        self.numbers = [i for i, value in enumerate(values) if not isinstance(value, torch.Tensor)]
        self.resized = [i for i, value in enumerate(values) if i not in self.numbers and _has_dynamic_layout(value)]
        self.is_static = not (self.floats or self.numbers or self.resized)

    def run(self, *arguments: Any) -> Any:
        if forward_ad._current_level >= 0:
            return self._fall_back(arguments, UnsupportedError("it is called under forward-mode differentiation"))
        key = () if self.is_static else self._key(arguments)
        if (kernel := self.kernels.get(key)) is None:
            kernel = self.kernels[key] = self._build(arguments)
        return kernel(arguments)

    def _key(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        """The key includes the inputs' strides, which decide the results' strides and which results are views."""
        key = [arguments[i] for i in self.numbers]
        for i in self.floats:
            key.append(arguments[i].item().hex())
        for i in self.resized:
            key += arguments[i].shape, arguments[i].stride()
        return tuple(key)

    def _build(self, arguments: Sequence[Any]) -> Callable[[Sequence[Any]], Any]:
        try:
            if len(self.kernels) >= MAX_KERNELS:
                raise UnsupportedError(
                    f"it has met {MAX_KERNELS} sets of sizes and strides, and each needs a build; pad the inputs"
                )
            captured = capture(self.module, arguments, self.floats)
            if not captured.results and not captured.dry_run.written:  # It only makes views, so no kernel is needed.
                return self._run_in_pytorch
            return Kernel(self.module, arguments, captured, self.workers, self._fall_back).run
        except Exception as error:  # Nothing has run yet, so PyTorch can take over from any failure.
            self._report(error)
            return self._run_in_pytorch

    def _run_in_pytorch(self, arguments: Sequence[Any]) -> Any:
        return self.module(*arguments)

    def _fall_back(self, arguments: Sequence[Any], cause: Exception) -> Any:
        self._report(cause)
        return self._run_in_pytorch(arguments)

    def _report(self, cause: Exception) -> None:
        if not self.fallback:
            raise cause
        if not self.has_warned:
            reason = cause if isinstance(cause, MpkcError) else f"a fault in mpkc: {cause!r}"
            warnings.warn(f"mpkc leaves a graph to PyTorch: {reason}", FallbackWarning, stacklevel=1)
        self.has_warned = True


def _has_dynamic_layout(tensor: Any) -> bool:
    return tensor.layout == torch.strided and not all(type(size) is int for size in (*tensor.shape, *tensor.stride()))


def _is_wrapped_float(node: Any, value: Any) -> bool:
    is_scalar = isinstance(value, torch.Tensor) and (value.ndim, value.dtype) == (0, torch.float64) and value.is_cpu
    return is_scalar and all(user.target == "item" for user in node.users)
