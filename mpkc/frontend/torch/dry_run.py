"""Runs a graph of Dynamo on fake tensors, to learn what eager PyTorch does with memory and with autograd."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from mpkc.errors import UnsupportedError, first_line
from mpkc.frontend.torch.real_strides import RealStrides


class Layout(NamedTuple):
    """Says where a tensor's elements lie in its storage, counted in elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @staticmethod
    def of(tensor: Any) -> "Layout":
        return Layout(tuple(tensor.shape), tuple(tensor.stride()), tensor.storage_offset())

    @property
    def memory_order(self) -> list[int]:
        """Returns the axes, from the largest stride to the smallest. An axis of one element stays where it is."""
        long_axes = [axis for axis, size in enumerate(self.shape) if size > 1]
        ordered = iter(sorted(long_axes, key=lambda axis: -self.strides[axis]))
        return [next(ordered) if size > 1 else axis for axis, size in enumerate(self.shape)]

    @property
    def span(self) -> int:
        """Returns how many elements of the storage lie from the tensor's first to its last."""
        if 0 in self.shape:
            return 0
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def may_overlap(self) -> bool:
        """Tells whether two of its elements may lie in one place, as those of an expanded tensor do."""
        span = 1
        for axis in reversed(self.memory_order):
            if self.shape[axis] > 1 and self.strides[axis] < span:
                return 0 not in self.shape
            span += (self.shape[axis] - 1) * self.strides[axis]
        return False


def fills_storage(tensor: Any) -> bool:
    """Tells whether each place of the storage holds exactly one of the tensor's elements."""
    return bool(tensor.nbytes == tensor.untyped_storage().nbytes()) and not Layout.of(tensor).may_overlap


@dataclass(frozen=True)
class DryRun:
    arguments: list[Any]
    returned: list[Any]
    written: set[int]  # These are the indices of the arguments that the graph changes in place.


def fake_arguments(arguments: Sequence[Any]) -> list[Any]:
    """Each fake has a storage of its own, because Dynamo doesn't guard which of its inputs share one."""
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)

    def fake(tensor: Any) -> Any:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)

    # Inference tensors have no version counter, which is what shows a write.
    with mode, torch.inference_mode(False):
        return [fake(argument) if torch.is_tensor(argument) else argument for argument in arguments]


@contextmanager
def as_in_eager(device: Any) -> Iterator[None]:
    """Fakes get real strides in this scope. It restores the modes that a graph leaves switched if it fails midway."""
    autocast = torch.autocast(
        device.type, torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
    )
    has_gradients = torch.is_grad_enabled()
    # Inference mode would hide which tensors are views.
    with torch.inference_mode(False), torch.set_grad_enabled(has_gradients), autocast, RealStrides():
        yield


def dry_run(module: Any, arguments: Sequence[Any]) -> DryRun:
    """Runs the graph under the caller's grad mode and autocast mode."""
    fakes = fake_arguments(arguments)
    tensors = {place: fake for place, fake in enumerate(fakes) if torch.is_tensor(fake)}
    for place, fake in tensors.items():
        fake.requires_grad_(arguments[place].requires_grad)
    first = next(iter(tensors.values()))
    had_gradients = torch.is_grad_enabled()
    try:
        with first.fake_mode, as_in_eager(first.device):
            returned = list(module(*fakes))
            has_gradients = torch.is_grad_enabled()
    except Exception as error:  # PyTorch raises many kinds of exception.
        if "leaf Variable that requires grad" in str(error):
            raise UnsupportedError("it changes an input in place that needs gradients") from error
        raise UnsupportedError(f"PyTorch can't run it on fake tensors: {first_line(error)}") from error
    if has_gradients != had_gradients:
        raise UnsupportedError("it turns gradients on or off for what follows it")
    for place, fake in tensors.items():
        real = arguments[place]
        if fake.grad_fn:
            raise UnsupportedError("it changes a tensor in place and needs gradients; call it under torch.no_grad()")
        if (Layout.of(fake), fake.requires_grad) != (Layout.of(real)._replace(offset=0), real.requires_grad):
            raise UnsupportedError("it changes the shape, the strides or requires_grad of an input")
    return DryRun(fakes, returned, {place for place, fake in tensors.items() if fake._version})
