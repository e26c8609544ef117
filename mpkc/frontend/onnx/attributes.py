"""Fits an ONNX node's attributes and inputs to the signature of its lowering, and refuses what doesn't fit."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from onnx import defs, helper

from mpkc.errors import UnsupportedError
from mpkc.frontend.trace.steps import Step

# These are the defaults of the attributes that no lowering takes, for the operators that onnx has no schema of.
CONTRIB_DEFAULTS: dict[str, dict[str, Any]] = {
    "com.microsoft.GroupQueryAttention": {
        "k_quant_type": "NONE",
        "v_quant_type": "NONE",
        "kv_cache_bit_width": 0,
        "qk_output": 0,
        "sliding_window_cache": 0,
    },
    "com.microsoft.RotaryEmbedding": {"is_packed_batching": 0, "scale": 1.0},
}

_signature = cache(inspect.signature)


def require_one_of(name: str, value: Any, choices: Sequence[Any]) -> None:
    if value not in choices:
        raise ValueError(f"its attribute '{name}' is {value!r}, and mpkc implements {', '.join(map(repr, choices))}")


def fit(step: Step, lowering: Callable[..., Any], opset: int) -> Step:
    """Returns the step with the keywords that its lowering takes.

    An attribute that the lowering lacks is dropped if it has its default value. A lowering with `**attributes` takes
    all that the standard gives its operator. One with a parameter `opset` or `num_outputs` is told those.
    """
    parameters = _signature(lowering).parameters
    kinds = [parameter.kind for parameter in parameters.values()]
    defaults = CONTRIB_DEFAULTS.get(step.operator) or _standard_defaults(step.operator, opset)

    def refuse(reason: str) -> UnsupportedError:
        return UnsupportedError(f"{step.origin} is not supported here: {reason}")

    keywords = {}
    for name, value in step.keywords.items():
        default = defaults.get(name)
        if name in parameters or (name in defaults and inspect.Parameter.VAR_KEYWORD in kinds):
            keywords[name] = value
        elif default is None:
            raise refuse(f"its attribute '{name}' is {value!r}, and mpkc doesn't implement that attribute")
        elif not isinstance(value, int | float | str | list) or value != default:
            raise refuse(f"its attribute '{name}' is {value!r}, and mpkc implements only the default, {default!r}")
    context = {"opset": opset, "num_outputs": len(step.results)}
    keywords |= {name: value for name, value in context.items() if name in parameters}

    # The first parameter is the tracer.
    max_inputs = kinds.count(inspect.Parameter.POSITIONAL_OR_KEYWORD) - 1
    if inspect.Parameter.VAR_POSITIONAL not in kinds and len(step.arguments) > max_inputs:
        raise refuse(f"mpkc doesn't implement its input number {len(step.arguments)}, '{step.arguments[-1]}'")
    return replace(step, keywords=keywords)


@cache
def _standard_defaults(operator: str, opset: int) -> dict[str, Any]:
    """Maps each attribute of a standard operator to its default, or to None if it has none."""
    try:
        schema = defs.get_schema(operator, min(opset, defs.onnx_opset_version()))
    except defs.SchemaError:
        return {}
    defaults = {}
    for name, attribute in schema.attributes.items():
        value = helper.get_attribute_value(attribute.default_value) if attribute.default_value.type else None
        defaults[name] = value.decode() if isinstance(value, bytes) else value
    return defaults
