"""Corrects the strides of fake tensors. Those of some operators, such as `roll`, differ from their real kernels'."""

from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

_UNSAFE_TAGS = {torch.Tag.nondeterministic_seeded, torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
# The results of matmuls are always contiguous, and a stand-in for a weight would be large.
_MATMULS = {torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class RealStrides(TorchDispatchMode):  # type: ignore[misc]
    """Where an operand isn't contiguous, the real operator is run on zeros, which are valid as indices too."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[str, list[Any] | None] = {}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = args, kwargs or {}
        if torch.is_inference_mode_enabled() and _is_composite(operator):
            # Autograd would have decomposed it in C++. A fake tensor does so in Python, where a view may become a copy.
            with self:
                return operator._op_dk(_COMPOSITE, *given[0], **given[1])
        result = operator(*given[0], **given[1])
        if not _needs_probe(operator, given, result):
            return result
        key = repr((operator, pytree.tree_map_only(torch.Tensor, _description, given)))
        if key not in self._known:
            self._known[key] = _probe(operator, given)
        if (real := self._known[key]) is None:
            return result
        fakes, structure = pytree.tree_flatten(result)
        return pytree.tree_unflatten([_restrided(*pair) for pair in zip(fakes, real, strict=True)], structure)


def _is_composite(operator: Any) -> bool:
    is_aten = isinstance(operator, torch._ops.OpOverload) and operator.namespace == "aten"
    return (
        is_aten
        and torch._C._dispatch_has_kernel(operator.name())
        and torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), _COMPOSITE)
    )


def _needs_probe(operator: Any, given: Any, result: Any) -> bool:
    if not isinstance(operator, torch._ops.OpOverload) or operator.namespace != "aten":
        return False
    if operator.overloadpacket in _MATMULS or _UNSAFE_TAGS & set(operator.tags) or operator._schema.is_mutable:
        return False
    operands, results = (list(filter(torch.is_tensor, pytree.tree_leaves(tree))) for tree in (given, result))
    if not results or not all(type(size) is int for tensor in operands + results for size in tensor.shape):
        return False
    is_view = any(a.untyped_storage() is b.untyped_storage() for a in operands for b in results)
    return not is_view and all(x.numel() for x in operands) and not all(x.is_contiguous() for x in operands)


def _description(tensor: Any) -> tuple[Any, ...]:
    return tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device


def _probe(operator: Any, given: Any) -> list[Any] | None:
    """Describes the real results, or gives None if the operator can't run."""

    def zeros(description: Any) -> Any:
        shape, strides, dtype, device = description
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        return torch.zeros(span, dtype=dtype, device=device).as_strided(shape, strides)

    try:
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            arguments, keywords = pytree.tree_map_only(torch.Tensor, lambda fake: zeros(_description(fake)), given)
            results = pytree.tree_leaves(operator(*arguments, **keywords))
            return [_description(result) if torch.is_tensor(result) else None for result in results]
    except RuntimeError:  # The device may lack memory, or the operator may refuse to divide by zero.
        return None


def _restrided(fake: Any, real: Any) -> Any:
    if real is None or not torch.is_tensor(fake) or fake.shape != real[0] or fake.stride() == real[1]:
        return fake
    return fake.new_empty_strided(*real[:2])
