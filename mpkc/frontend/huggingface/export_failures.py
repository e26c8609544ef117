"""Says which module of a transformers model can't be exported as a decoder, and why."""

import traceback
from typing import Any

from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from transformers.cache_utils import Cache, CacheLayerMixin

from mpkc.errors import UnsupportedError

_DATA_DEPENDENT = (DataDependentOutputException, DynamicOutputShapeException, GuardOnDataDependentSymNode)
_ONLY_KV = "mpkc keeps only what transformers' standard cache holds"


def explain_failure(model: Any, error: Exception) -> UnsupportedError:
    """The traceback shows which module was running, and what it asked of the cache."""
    names = {id(module): name for name, module in model.named_modules()}
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    running = [frame.f_locals["self"] for frame in frames if id(frame.f_locals.get("self")) in names]
    module = running[-1] if running else model
    place = _describe_module(model, names[id(module)])
    if any(frame.f_code.co_name == "update_indexer" for frame in frames):
        return UnsupportedError(f"{place} keeps the keys of a sparse-attention indexer, and {_ONLY_KV}")
    if isinstance(error, AttributeError) and isinstance(error.obj, Cache | CacheLayerMixin):
        return UnsupportedError(f"{place} keeps state in a special kind of cache, and {_ONLY_KV}")
    if isinstance(error, _DATA_DEPENDENT) and hasattr(module, "rope_type"):
        return UnsupportedError(
            f"{place} uses the RoPE scaling {module.rope_type!r}, whose frequencies change with the sequence length; "
            "mpkc can't fix them for this module"
        )
    if isinstance(error, _DATA_DEPENDENT):
        return UnsupportedError(f"{place} has control flow or shapes that depend on the values of a tensor")
    return UnsupportedError(
        f"{place} fails on a few new tokens after transformers' standard KV cache, so it can't be exported as a "
        "decoder; MPKC_TRACEBACK=1 shows how"
    )


def refuse_before_export(model: Any) -> None:
    """Refuses the models whose export would succeed, and be another model."""
    for name, module in model.get_decoder().named_modules():
        # RoBERTa and its kin number the tokens in their own way, unless they are given positions, as the export does.
        if hasattr(module, "create_position_ids_from_input_ids"):
            raise UnsupportedError(f"{name} ({type(module).__name__}) derives its positions from the token ids")
    # Some recurrent models have no layer types, and keep their state in a module or pass it around the cache. Later
    # versions of transformers don't mark them, and there their export fails.
    has_layer_types = getattr(model.config.get_text_config(decoder=True), "layer_types", None)
    if getattr(model, "_is_stateful", False) and not has_layer_types:
        raise UnsupportedError(f"{type(model).__name__} keeps a recurrent state of its own, and {_ONLY_KV}")


def _describe_module(model: Any, name: str) -> str:
    kind = type(model.get_submodule(name)).__name__
    return f"{name.removeprefix(f'{model.base_model_prefix}.')} ({kind})" if name else kind
