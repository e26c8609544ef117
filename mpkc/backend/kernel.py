"""One graph at one set of sizes, compiled: it runs on the caller's tensors and stream."""

import logging
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from mpkc import _runtime
from mpkc.backend.builds import built_folder
from mpkc.errors import FallbackWarning, InputError, UnsupportedError
from mpkc.frontend.dynamo import View, capture
from mpkc.frontend.general.program import lower_general
from mpkc.loading import load
from mpkc.ops.generated import ExpressionOperator
from mpkc.pipeline import make_general_plan
from mpkc.target import Target, choose_target, find_gpu

log = logging.getLogger("mpkc")

ALIGNMENT = 16
MOST_HANDLES = 128  # one graph may serve many modules, such as the layers of a model
_DLPACK = {"bf16": (4, 16), "fp16": (2, 16), "fp32": (2, 32), "int32": (0, 32), "int64": (0, 64), "bool": (6, 8)}


class Kernel:
    def __init__(self, module: Any, arguments: Sequence[Any], floats: Sequence[int], workers: int | None) -> None:
        self.module, self.captured = module, capture(module, arguments, floats)
        captured, self.device = self.captured, self.captured.device
        self.gpu: int | None = self.device.index if self.device.type == "cuda" else None
        target = _target(self.device, workers)
        graph = lower_general(captured.program, {}, captured.dtype, captured.elements)
        self.changed = [number for number, port in enumerate(graph.ports) if port.is_changed]
        if self.changed and any(captured.differentiable):
            raise UnsupportedError("it changes a tensor in place and needs gradients; call it under torch.no_grad()")
        self.folder = built_folder(make_general_plan([graph], target, captured.dtype))
        # An index out of range makes float results NaN, and fails the next call. Other results couldn't show it.
        kinds = {dtype.is_floating_point for _, dtype in captured.results}
        self.waits = kinds != {True} and any(
            isinstance(own, ExpressionOperator) and own.has_checks() for own in graph.operators
        )
        described = [(port.name, *_DLPACK[str(port.element)], port.row_shape) for port in graph.ports]
        self.ports = _runtime.Tensors(described, 1 if self.gpu is None else 2, self.gpu or 0)
        self.weights = {weight.name: captured.weights[weight.name] for weight in graph.weights() if weight.borrowed}
        self.borrowed = list(self.weights.values())
        self.handles: dict[tuple[int, ...], _runtime.Model] = {}
        self._handle(arguments, tuple(arguments[i].data_ptr() for i in self.borrowed))
        self.is_direct = captured.returned == [View(number) for number in range(len(captured.results))]
        self.run = self._run_with_gradients if any(captured.differentiable) else self._run

    def _handle(self, arguments: Sequence[Any], addresses: tuple[int, ...]) -> _runtime.Model:
        """Tasks hold the addresses of the weights, so they see any change of their values."""
        if len(self.handles) == MOST_HANDLES:
            del self.handles[next(iter(self.handles))]
        weights = {name: arguments[i] for name, i in self.weights.items()}
        self.handles[addresses] = load(self.folder, weights=weights, device=self.gpu or 0)._handle
        return self.handles[addresses]

    def _run(self, arguments: Sequence[Any]) -> list[Any]:
        weights = tuple([arguments[i].data_ptr() for i in self.borrowed])
        if (handle := self.handles.get(weights)) is None:
            if any(address % ALIGNMENT for address in weights) or not all(
                arguments[i].is_contiguous() for i in self.borrowed
            ):
                message = "mpkc leaves a graph to PyTorch: a weight is no longer contiguous and aligned to 16 bytes"
                warnings.warn(message, FallbackWarning, stacklevel=1)
                return list(self.module(*arguments))
            handle = self._handle(arguments, weights)
        inputs = [arguments[i].contiguous() for i in self.captured.inputs]
        inputs = [tensor.clone() if tensor.data_ptr() % ALIGNMENT else tensor for tensor in inputs]
        results = [torch.empty(shape, dtype=dtype, device=self.device) for shape, dtype in self.captured.results]
        stream = 0 if self.gpu is None else torch._C._cuda_getCurrentRawStream(self.gpu)
        handle.run_at(self.ports, [tensor.data_ptr() for tensor in inputs + results], stream, self.waits)
        if self.changed:
            self._note_changes(arguments, inputs)
        if self.is_direct:
            return results
        return [own.of(arguments, results) if isinstance(own, View) else own for own in self.captured.returned]

    def _note_changes(self, arguments: Sequence[Any], inputs: Sequence[Any]) -> None:
        tensors = [arguments[self.captured.inputs[number]] for number in self.changed]
        for tensor, number in zip(tensors, self.changed, strict=True):
            if inputs[number] is not tensor:
                tensor.copy_(inputs[number])
        torch.autograd.graph.increment_version(tensors)

    def _run_with_gradients(self, arguments: Sequence[Any]) -> Any:
        return _Recomputed.apply(self, *arguments)


class _Recomputed(torch.autograd.Function):  # type: ignore[misc]
    """The kernel keeps nothing for a backward pass, so that runs the graph again in PyTorch."""

    @staticmethod
    def forward(context: Any, kernel: Kernel, *arguments: Any) -> tuple[Any, ...]:
        context.kernel, context.others = kernel, [None if torch.is_tensor(own) else own for own in arguments]
        kind = kernel.device.type
        context.autocast = torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
        context.save_for_backward(*(own if torch.is_tensor(own) else None for own in arguments))
        results = kernel._run(arguments)
        pairs = zip(results, kernel.captured.differentiable, strict=True)
        context.mark_non_differentiable(*(own for own, wanted in pairs if torch.is_tensor(own) and not wanted))
        return tuple(results)

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
        needed = context.needs_input_grad[1:]
        saved = zip(context.saved_tensors, context.others, needed, strict=True)
        arguments = [other if tensor is None else tensor.detach().requires_grad_(need) for tensor, other, need in saved]
        with torch.enable_grad(), context.autocast:
            results = context.kernel.module(*arguments)
        chosen = [i for i, wanted in enumerate(context.kernel.captured.differentiable) if wanted]
        leaves = [own for own, need in zip(arguments, needed, strict=True) if need]
        outputs, incoming = ([own[i] for i in chosen] for own in (results, gradients))
        found = iter(torch.autograd.grad(outputs, leaves, incoming, allow_unused=True))
        return None, *(next(found) if need else None for need in needed)


def _target(device: Any, workers: int | None) -> Target:
    if device.type == "cpu":
        log.warning("the tensors are on the CPU, so the kernel runs on the emulator, which is slow")
        return choose_target("host", workers)
    gpu = find_gpu(device.index) if device.type == "cuda" else None
    if not gpu:
        raise UnsupportedError(f"its tensors are on {device}, which is no NVIDIA GPU")
    try:
        return choose_target(None, workers, device.index)
    except InputError as error:
        raise UnsupportedError(str(error)) from error
