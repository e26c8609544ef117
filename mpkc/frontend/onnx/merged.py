"""Finds the flag of a merged decoder, and sets it as the decoder's owners do.

optimum merges two exports of a decoder into one `If`. One branch reads a prompt and ignores the cache inputs, the other
continues from them, and a boolean input chooses. A caller sets that flag exactly when the cache isn't empty.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx

from mpkc.frontend.onnx.file import all_nodes
from mpkc.frontend.trace.node import Node
from mpkc.frontend.trace.program import InputSpec, Program
from mpkc.frontend.trace.tracer import Tracer


@dataclass(frozen=True)
class _CacheFlag:
    spec: InputSpec
    with_cache: bool  # This value chooses the branch that reads the cache.


def without_cache_flag(program: Program, graph: onnx.GraphProto) -> Program:
    """Returns the program as it is, unless it is a merged decoder."""
    flag = _find_flag(program, graph)
    if not flag:
        return program
    place = program.inputs.index(flag.spec)

    def trace(t: Tracer, inputs: Sequence[Node]) -> list[Node]:
        has_past = any(node.size for node in inputs if node.kind == "float")
        value = t.literal(np.full([1] * len(flag.spec.shape), has_past == flag.with_cache))
        return program.trace(t, [*inputs[:place], value, *inputs[place:]])

    others = tuple(spec for spec in program.inputs if spec is not flag.spec)
    return replace(program, inputs=others, trace=trace, cache_flag=flag.spec.name)


def _find_flag(program: Program, graph: onnx.GraphProto) -> _CacheFlag | None:
    caches = [spec for spec in program.inputs if spec.kind == "float"]
    takes_tokens = any(spec.kind == "int" and len(spec.shape) == 2 for spec in program.inputs)
    can_grow = all(len(spec.shape) in (3, 4) and any(isinstance(n, str) for n in spec.shape[1:]) for spec in caches)
    if not takes_tokens or not caches or not can_grow:
        return None
    names = {spec.name for spec in caches}
    flags = {spec.name: spec for spec in program.inputs if spec.kind == "bool" and set(spec.shape) <= {1}}
    for node in graph.node:
        if node.op_type != "If" or not node.input or node.input[0] not in flags:
            continue
        if sum(node.input[0] in other.input for other in all_nodes(graph)) > 1:
            continue
        branches = {attribute.name == "then_branch": attribute.g for attribute in node.attribute}
        for value, branch in branches.items():
            other = branches.get(not value, branch)
            if names <= _appended_to(branch) and not names & _read_by(other):
                return _CacheFlag(flags[node.input[0]], value)
    return None


def _read_by(graph: onnx.GraphProto) -> set[str]:
    return {name for node in all_nodes(graph) for name in node.input}


def _appended_to(graph: onnx.GraphProto) -> set[str]:
    """Returns the values that the graph may extend as it would a cache, by a join or inside an attention operator."""
    names: set[str] = set()
    for node in all_nodes(graph):
        if node.op_type == "Concat":
            names.update(node.input[:1])
        elif node.op_type.endswith("Attention"):
            names.update(node.input)
    return names
