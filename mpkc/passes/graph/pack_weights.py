"""Chooses the matrices that lie in 12 bits a weight; see runtime_cpp/device/formats/packed.h."""

from dataclasses import replace
from functools import cache

import numpy as np

from mpkc import _runtime
from mpkc.ir.choices import Weights
from mpkc.ir.graph import Graph
from mpkc.ir.operator import Operator
from mpkc.ir.values import Constant
from mpkc.ops.experts import ExpertDown, ExpertUp
from mpkc.ops.linear import GROUP_ROWS, Linear
from mpkc.ops.tokens import Embed
from mpkc.support.safetensors_io import DTYPES

L2_BYTES = 50 << 20  # of an H100 or H200
HAND_OVER_BYTES = 10 << 20  # that their buses stream in the 3 microseconds from one linear to the next
SAMPLED_GROUPS = 32
# A unit that spills waits for a load of its own, which takes as long as streaming many others.
MOST_SPILLS = 0.02


def pack_weights(graph: Graph, weights: Weights, are_random: bool) -> Graph:
    """A table is packed only if the head shares it, because a step reads little of it otherwise."""

    @cache
    def gains(matrix: Constant) -> bool:
        is_smaller = not matrix.borrowed and replace(matrix, packed=True).size_in_bytes < matrix.size_in_bytes
        return is_smaller and (are_random or _share_of_spills(matrix) <= MOST_SPILLS)

    chosen = set(filter(gains, candidates(graph, weights)))

    def packed(operator: Operator) -> Operator:
        if isinstance(operator, ExpertUp) and operator.ahead and operator.ahead in chosen:
            operator = replace(operator, ahead=replace(operator.ahead, packed=True))
        if isinstance(operator, Linear) and operator.streamed in chosen:
            return replace(operator, matrices=tuple(replace(own, packed=True) for own in operator.matrices))
        if isinstance(operator, Embed) and operator.table in chosen:
            return replace(operator, table=replace(operator.table, packed=True))
        return operator

    return graph.with_operators(map(packed, graph.operators))


def candidates(graph: Graph, weights: Weights) -> set[Constant]:
    """For "auto", those whose time is that of crossing the memory bus."""
    linears = [own for own in graph.operators if isinstance(own, Linear) and weights != "plain"]
    if weights == "auto":
        if not graph.is_decoder or not linears:
            return set()
        *body, _ = sizes = [own.streamed.size_in_bytes for own in linears]
        if sum(sizes) <= L2_BYTES:
            return set()
        # Where the hand-overs take longer than the bus does, widening would only add to them.
        least = HAND_OVER_BYTES if sum(body) < len(body) * HAND_OVER_BYTES else 0
        # Each page of an ExpertDown has other inputs, so it can't widen its pages as fast as they come.
        linears = [own for own in linears if own.streamed.size_in_bytes >= least and not isinstance(own, ExpertDown)]
    return {own.streamed for own in linears}


def _share_of_spills(matrix: Constant) -> float:
    """In groups of rows that are spread over it, as rank 0 has them."""
    places = (np.arange(SAMPLED_GROUPS) + 0.5) / SAMPLED_GROUPS
    firsts = np.unique((places * matrix.rows // GROUP_ROWS).astype(int)) * GROUP_ROWS
    rows = (firsts[:, None] + np.arange(GROUP_ROWS)).reshape(-1)
    with np.errstate(all="ignore"):
        bits = matrix.read(rows[rows < matrix.rows]).astype(DTYPES["BF16"]).view(np.uint16)
    return float(np.mean(_runtime.pack_and_widen(bits)[1] > _runtime.MOST_ESCAPES))
