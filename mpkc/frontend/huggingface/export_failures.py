"""Says which module of a transformers model can't be exported as a decoder, and why."""

import traceback
from typing import Any

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from transformers.cache_utils import Cache, CacheLayerMixin

from mpkc.errors import UnsupportedError, first_line

# These are the methods of transformers' Cache through which a layer keeps something other than keys and values.
_OTHER_STATE = {
    "update_recurrent_state": "a recurrent state",
    "update_conv_state": "a recurrent state",
    "has_previous_state": "a recurrent state",
    "update_indexer": "the keys of a sparse-attention indexer",
}
_DATA_DEPENDENT = (DataDependentOutputException, DynamicOutputShapeException, GuardOnDataDependentSymNode)
_ONLY_KV = "mpkc keeps only a KV cache between tokens"


def explain_failure(model: Any, error: Exception) -> UnsupportedError:
    """The traceback shows which module was running, and what it asked of the cache."""
    names = {id(module): name for name, module in model.named_modules()}
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    running = [frame.f_locals["self"] for frame in frames if id(frame.f_locals.get("self")) in names]
    module = running[-1] if running else model
    place = _describe_module(model, names[id(module)])
    states = [_OTHER_STATE[frame.f_code.co_name] for frame in frames if frame.f_code.co_name in _OTHER_STATE]
    if states:
        return UnsupportedError(f"{place} keeps {states[0]}, and {_ONLY_KV}")
    if isinstance(error, AttributeError) and isinstance(error.obj, Cache | CacheLayerMixin):
        return UnsupportedError(f"{place} keeps state in a special kind of cache, and {_ONLY_KV}")
    if isinstance(error, _DATA_DEPENDENT) and hasattr(module, "rope_type"):
        return UnsupportedError(
            f"{place} uses the RoPE scaling {module.rope_type!r}, whose frequencies change with the sequence length; "
            "only fixed scalings are supported"
        )
    if isinstance(error, _DATA_DEPENDENT):
        return UnsupportedError(f"{place} has control flow or shapes that depend on the values of a tensor")
    cause = f"{type(error).__name__}: {first_line(error)}"
    return UnsupportedError(f"torch.export can't trace {place} with a KV cache: {cause}")


def refuse_state_layers(model: Any) -> None:
    """Refuses the layers whose type in the config says that they keep a state in place of a KV cache, or beside it."""
    layer_types = getattr(model.config.get_text_config(decoder=True), "layer_types", None) or []
    for index, layer_type in enumerate(layer_types):
        if layer_type in ("conv", "linear_attention", "hybrid", "hybrid_sliding"):
            state = "the state of a convolution over tokens" if layer_type == "conv" else "a recurrent state"
            place = _describe_module(model, _state_module(model, index))
            raise UnsupportedError(f"{place} keeps {state}, and {_ONLY_KV}")
    # Some recurrent models have no layer types, and pass their state around the cache.
    if model._is_stateful and not layer_types:
        place = _describe_module(model, _state_module(model))
        raise UnsupportedError(f"{place} keeps a recurrent state, and {_ONLY_KV}")


def _describe_module(model: Any, name: str) -> str:
    kind = type(model.get_submodule(name)).__name__
    return f"{name.removeprefix(f'{model.base_model_prefix}.')} ({kind})" if name else kind


def _state_module(model: Any, layer: int | None = None) -> str:
    """Names the module that holds the layer's convolution over tokens, or else the innermost with its `layer_idx`."""
    modules = {
        name: module
        for name, module in model.named_modules()
        if layer is None or getattr(module, "layer_idx", None) == layer
    }
    for name, module in modules.items():
        if any(isinstance(child, torch.nn.Conv1d) for child in module.children()):
            return str(name)
    return "" if layer is None else max(modules, key=lambda name: name.count("."), default="")
