"""Derives the number types of ONNX operators during the trace, because a file needn't give those of its values."""

from collections.abc import Callable, Sequence
from typing import Any

from onnx import TensorProto, helper

from mpkc.frontend.trace.dtypes import common_type, kind_of_type
from mpkc.frontend.trace.node import Node
from mpkc.frontend.trace.steps import Step, StoredTensor, type_of_stored
from mpkc.frontend.trace.tracer import Tracer
from mpkc.frontend.trace.typed_steps import exact_operands, settled

_CASTS = {"Cast", "CastLike"}
_GIVE_INDICES = {"Shape", "Size", "ArgMax", "ArgMin", "NonZero", "TopK", "MaxPool"}
# These operators are discontinuous, so their operands must be rounded as the graph rounds them.
_JUMPING = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Mod", "Floor", "Ceil", "Round"}
# An operator works in the type of its first input, unless another is listed here.
_DATA_INPUT = {"Where": 1, "CastLike": 1, "OneHot": 2, "com.microsoft.GatherBlockQuantized": 1}
_NORMS = {"LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"}
_WIDEST = {"bool": "bool", "int": "int64", "float": "float32"}


def lower_typed(
    t: Tracer,
    step: Step,
    arguments: Sequence[Node | None],
    types: Sequence[str | None],
    lower: Callable[[Sequence[Node | None]], Any],
) -> list[tuple[Node, str] | None]:
    """Returns each result of `lower` with its type, or None where it computes none. `types` are the arguments'."""
    dtype = _working_type(step, types)
    asks_for_float64 = TensorProto.DOUBLE in (step.keywords.get("stash_type"), step.keywords.get("softmax_precision"))
    with t.computing_in("float64" if asks_for_float64 else dtype):
        given = list(filter(None, arguments))
        if step.operator in _JUMPING:
            arguments = exact_operands(t, given, dtype)
        elif step.operator in _CASTS and kind_of_type(dtype) == "int" and given[0].kind == "float":
            arguments = [*exact_operands(t, given[:1], str(types[0])), *given[1:]]
        result = lower(arguments)
        results = [result] if isinstance(result, Node) else result
        numbered = {index: node for index, node in enumerate(results) if node}
        result_types = [_result_type(step, index, node, dtype) for index, node in numbered.items()]
        cast_from = [str(types[0])] if step.operator in _CASTS else []
        nodes = settled(t, list(numbered.values()), result_types, cast_from)
    typed = dict(zip(numbered, zip(nodes, result_types, strict=True), strict=True))
    return [typed.get(index) for index in range(len(results))]


def _working_type(step: Step, types: Sequence[str | None]) -> str:
    if step.operator == "Cast":
        return str(helper.tensor_dtype_to_np_dtype(step.keywords["to"]).name)
    if step.operator in ("Constant", "ConstantOfShape"):
        name, value = next(iter(step.keywords.items()), ("value_float", 0.0))
        return type_of_stored(value) if isinstance(value, StoredTensor) else "int64" if "int" in name else "float32"
    if step.operator in _NORMS:  # A norm weight may have a wider type than the input.
        return common_type(str(types[0]), str(types[1]))
    if step.operator in ("Shape", "Size"):
        return "int64"
    return types[_DATA_INPUT.get(step.operator, 0)] or "float32"


def _result_type(step: Step, index: int, node: Node, dtype: str) -> str:
    is_index = step.operator in _GIVE_INDICES and (index > 0 or step.operator not in ("TopK", "MaxPool"))
    is_statistic = step.operator in _NORMS and index > 0
    return _WIDEST[node.kind] if is_index or is_statistic or node.kind != kind_of_type(dtype) else dtype
