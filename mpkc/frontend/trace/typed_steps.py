"""Gives a traced operator the meaning that its declared number types have.

Nodes are computed in float32 and int64, whatever the graph's types. Extra digits do no harm, so a 16-bit operator only
leaves a note that its result may be stored in 16 bits. Where the model can depend on the loss of digits, the loss
becomes a node: at a narrowing cast, before a comparison, and where a narrow integer may overflow.
"""

import math
from collections.abc import Callable, Iterable, Sequence

from mpkc.frontend.trace.dtypes import HALF_TYPES, common_type, holds, kind_of_type
from mpkc.frontend.trace.node import LAYOUT_OPS, Node, before_layout, upstream
from mpkc.frontend.trace.tracer import Tracer, Value
from mpkc.ir.functions import ROUNDINGS, WRAPPINGS

_ROUNDED_TO = {function: dtype for dtype, function in ROUNDINGS.items()}
_MOVES = {"take", "index", "put", "concat"}  # Their elements are those of their inputs, so they can't overflow.


def float_type_of(t: Tracer, node: Node) -> str:
    """Returns the narrowest type in which the graph holds this value."""
    source = before_layout(node)
    if source.kind == "bool" or (source.op == "cast" and source.inputs[0].kind == "bool"):
        return "bool"
    if source.op == "stored":
        return str(source.detail.dtype)
    return _ROUNDED_TO.get(source.op) or t.float_types.get(source, "float32")


def declared_input(t: Tracer, node: Node, dtype: str) -> Node:
    """Returns the node that stands for an input of this type."""
    if dtype == "float64" and node.varies:
        return t.float64_input(node)
    if dtype in HALF_TYPES:
        t.float_types[node] = dtype
    return node


def settled(t: Tracer, results: Sequence[Node], dtypes: Sequence[str], operand_types: Iterable[str]) -> list[Node]:
    """Returns the results of the operator that `t` has just traced, in their declared types.

    `operand_types` are the types of the tensors from which it took their values, so not those of its indices.
    """
    computed, operand_types = set(t.step.nodes), list(operand_types)
    result_types = {before_layout(node): dtype for node, dtype in zip(results, dtypes, strict=True)}
    for node in computed:
        if node.kind == "float" and node.op not in LAYOUT_OPS:
            # Frameworks compute the inside of an operator in float32. If two share a node, the wider type wins.
            dtype = result_types.get(node, "float32")
            t.float_types[node] = common_type(t.float_types.get(node, dtype), dtype)

    def settle(node: Node, dtype: str) -> Node:
        source = before_layout(node)
        is_narrowed = not all(holds(dtype, operand) for operand in operand_types)
        if node.kind == "int" and (is_narrowed or (source in computed and source.op not in _MOVES)):
            return _wrapped(t, node, dtype)
        if node.kind == "float" and is_narrowed and dtype != "float64":
            node = t.in_float32(node)
        # A constant is rounded when compiling, which costs nothing.
        is_rounded = is_narrowed or (source in computed and not node.varies)
        return _rounded(t, node, dtype) if node.kind == "float" and is_rounded and not t.is_decoder else node

    return [settle(node, dtype) for node, dtype in zip(results, dtypes, strict=True)]


def exact_operands(t: Tracer, operands: Sequence[Value], dtype: str) -> list[Node]:
    """Converts the operands of a discontinuous operator, such as a comparison, to the type that it works in."""
    nodes = [t.node_of(operand) for operand in operands]
    if kind_of_type(dtype) == "int":
        return [_wrapped(t, node, dtype) if node.kind == "int" and node.rank == 0 else node for node in nodes]
    if kind_of_type(dtype) == "bool":
        return nodes
    # Rounding changes neither a sign, nor whether a value is infinite or NaN.
    is_sign_or_nan_test = len(nodes) == 2 and (
        nodes[0] is nodes[1] or any(t.scalar(node) in (0, math.inf, -math.inf) for node in nodes)
    )
    floats = [t.cast(node, "float") for node in nodes]
    return floats if is_sign_or_nan_test else [_rounded(t, node, dtype) for node in floats]


def refuse_float64(t: Tracer, results: Iterable[Node]) -> None:
    """Constants are evaluated in float64 where the graph says so, but no task computes in it."""
    if t.has_float64:
        for node in upstream([*results, *(change.after for change in t.changes.values())]):
            if node.is_float64 and node.varies:
                raise node.refuse(
                    "it works in float64 on values that come from the inputs, and the kernel computes in float32; "
                    "convert that part of the model to float32"
                )


def _rounded(t: Tracer, node: Node, dtype: str) -> Node:
    source = before_layout(node)
    # A computed value may have more digits than its type, and so may an input that the caller passes as float32.
    source_type = float_type_of(t, source)
    has_its_types_digits = source.op in ("stored", *_ROUNDED_TO) or source_type == "bool"
    if dtype not in HALF_TYPES or (has_its_types_digits and holds(dtype, source_type)):
        return node
    return _before_broadcasts(t, node, lambda value: t.apply(ROUNDINGS[dtype], t.in_float32(value)))


def _wrapped(t: Tracer, node: Node, dtype: str) -> Node:
    if dtype == "uint64":
        raise ValueError("it computes in uint64; use int64")
    # A decoder's only integers that come from the caller are its tokens, which any index type holds.
    is_token = t.is_decoder and before_layout(node).op == "input" and holds(dtype, "int32")
    if dtype == "int64" or is_token or before_layout(node).op == WRAPPINGS[dtype]:
        return node
    return _before_broadcasts(t, node, lambda value: t.apply(WRAPPINGS[dtype], value))


def _before_broadcasts(t: Tracer, node: Node, convert: Callable[[Node], Node]) -> Node:
    """Converts the elements at their source, so that a filled tensor is still seen to be one number."""
    if node.op in ("broadcast", "reshape"):
        return t.with_inputs(node, [_before_broadcasts(t, node.inputs[0], convert)])
    return t.literal(t.dense(convert(node))) if node.op == "literal" else convert(node)
