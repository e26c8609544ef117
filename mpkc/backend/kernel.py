"""Runs one graph, compiled for one set of sizes, on the caller's tensors and stream."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from mpkc import _runtime
from mpkc.backend.builds import built_folder
from mpkc.backend.outputs import Outputs
from mpkc.backend.overlap import OverlapCheck
from mpkc.errors import InputError, UnsupportedError
from mpkc.frontend.general.program import lower_general
from mpkc.frontend.torch.dynamo import Captured
from mpkc.ops.generated import ExpressionOperator
from mpkc.pipeline import make_general_plan
from mpkc.runtime.loading import load
from mpkc.target import Target, choose_target, find_gpu

log = logging.getLogger("mpkc")

ALIGNMENT = 16
MAX_HANDLES = 128  # One graph may serve many modules, such as the layers of a model.
_DLPACK = {"bf16": (4, 16), "fp16": (2, 16), "fp32": (2, 32), "int32": (0, 32), "int64": (0, 64), "bool": (6, 8)}


class _Binding(NamedTuple):
    """Holds the kernel, loaded for the weights at one set of addresses."""

    handle: _runtime.Model
    overlap_check: OverlapCheck | None


class Kernel:
    """`fall_back` is called with the arguments of a call that the kernel can't serve, and with the cause."""

    def __init__(
        self,
        module: Any,
        arguments: Sequence[Any],
        captured: Captured,
        workers: int | None,
        fall_back: Callable[[Sequence[Any], Exception], Any],
    ) -> None:
        self.inputs, self.device, self.fall_back = captured.inputs, captured.device, fall_back
        self.gpu: int | None = self.device.index if self.device.type == "cuda" else None
        self.outputs = Outputs(module, captured)
        self.results = [(tuple(result.shape), result.stride(), result.dtype) for result in captured.results]
        target = _target(self.device, workers)
        graph = lower_general(captured.program, {}, captured.dtype, captured.elements)
        self.changed = [number for number, port in enumerate(graph.ports) if port.is_changed]
        self.written = [self.inputs[number] for number in self.changed]
        if (self.written or captured.dry_run.written) and self.outputs.need_gradients:
            raise UnsupportedError("it changes a tensor in place and needs gradients; call it under torch.no_grad()")
        self.folder = built_folder(make_general_plan([graph], target, captured.dtype))
        # An index out of range makes float results NaN, and fails the next call. Other results couldn't show it.
        kinds = {result.is_floating_point() for result in captured.results}
        self.waits = kinds != {True} and any(
            isinstance(operator, ExpressionOperator) and operator.has_checks() for operator in graph.operators
        )
        described = [(port.name, *_DLPACK[str(port.element)], port.row_shape) for port in graph.ports]
        self.ports = _runtime.Tensors(described, 1 if self.gpu is None else 2, self.gpu or 0)
        self.weights = {weight.name: captured.weights[weight.name] for weight in graph.weights() if weight.borrowed}
        self.borrowed = list(self.weights.values())
        self.bindings: dict[tuple[int, ...], _Binding] = {}
        self._bind(arguments, tuple(arguments[i].data_ptr() for i in self.borrowed))

    def _bind(self, arguments: Sequence[Any], addresses: tuple[int, ...]) -> _Binding:
        """Tasks hold the addresses of the weights, so they see any change of their values."""
        if len(self.bindings) >= MAX_HANDLES:
            del self.bindings[next(iter(self.bindings))]
        weights = {name: arguments[i] for name, i in self.weights.items()}
        read = [i for i in self.inputs if i not in self.written]
        binding = _Binding(
            load(self.folder, weights=weights, device=self.gpu or 0)._handle,
            OverlapCheck(arguments, self.written, read, self.borrowed) if self.written else None,
        )
        self.bindings[addresses] = binding
        return binding

    def run(self, arguments: Sequence[Any]) -> Any:
        weights = tuple([arguments[i].data_ptr() for i in self.borrowed])
        if (binding := self.bindings.get(weights)) is None:
            if any(arguments[i].data_ptr() % ALIGNMENT or not arguments[i].is_contiguous() for i in self.borrowed):
                cause = UnsupportedError("a weight is no longer contiguous and aligned to 16 bytes")
                return self.fall_back(arguments, cause)
            binding = self._bind(arguments, weights)
        inputs = list(map(torch.Tensor.contiguous, [arguments[i] for i in self.inputs]))
        addresses = list(map(torch.Tensor.data_ptr, inputs))
        if math.gcd(ALIGNMENT, *addresses) != ALIGNMENT:
            inputs = [tensor.clone() if tensor.data_ptr() % ALIGNMENT else tensor for tensor in inputs]
            addresses = list(map(torch.Tensor.data_ptr, inputs))
        if binding.overlap_check and binding.overlap_check.finds_overlap(arguments):
            cause = UnsupportedError("it changes an input in place that shares its memory with another")
            return self.fall_back(arguments, cause)
        device = self.device
        results = [
            torch.empty_strided(shape, strides, dtype=dtype, device=device) for shape, strides, dtype in self.results
        ]
        stream = 0 if self.gpu is None else torch._C._cuda_getCurrentRawStream(self.gpu)
        binding.handle.run_at(self.ports, addresses + [result.data_ptr() for result in results], stream, self.waits)
        if self.changed:
            self._note_changes(arguments, inputs)
        return results if self.outputs.are_the_results else self.outputs.make(arguments, results)

    def _note_changes(self, arguments: Sequence[Any], inputs: Sequence[Any]) -> None:
        tensors = [arguments[i] for i in self.written]
        for tensor, number in zip(tensors, self.changed, strict=True):
            if inputs[number] is not tensor:
                tensor.detach().copy_(inputs[number].detach())
        torch.autograd.graph.increment_version(tensors)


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
