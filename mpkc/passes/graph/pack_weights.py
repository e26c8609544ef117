"""Chooses the matrices that lie in 12 bits a weight; see runtime_cpp/device/formats/packed.h."""

from collections.abc import Sequence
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
from mpkc.target import Architecture

SYNC_SECONDS = 3.13e-6  # This much passes between the end of one linear and the start of the next.
SAMPLED_GROUPS = 32
# A unit that spills waits for a load of its own, which takes as long as streaming many others.
MAX_SPILLS = 0.02


def pack_weights(
    graph: Graph, weights: Weights, gpu: Architecture, are_random: bool, earlier: Sequence[Graph] = ()
) -> Graph:
    """A table is packed only if the head shares it, because a step reads little of it otherwise.

    A matrix that one of the `earlier` graphs has too stays as it is there, so that they share one copy.
    """
    decided = {replace(one, packed=False): one.packed for other in earlier for one in other.constants()}

    @cache
    def gains(matrix: Constant) -> bool:
        is_smaller = not matrix.borrowed and replace(matrix, packed=True).size_in_bytes < matrix.size_in_bytes
        return is_smaller and (are_random or _share_of_spills(matrix) <= MAX_SPILLS)

    chosen = set(filter(gains, candidates(graph, weights, gpu) - decided.keys()))
    chosen |= {matrix for matrix, is_packed in decided.items() if is_packed}

    def packed(operator: Operator) -> Operator:
        if isinstance(operator, ExpertUp) and operator.ahead and operator.ahead in chosen:
            operator = replace(operator, ahead=replace(operator.ahead, packed=True))
        if isinstance(operator, Linear) and operator.streamed in chosen:
            return replace(operator, matrices=tuple(replace(matrix, packed=True) for matrix in operator.matrices))
        if isinstance(operator, Embed) and operator.table in chosen:
            return replace(operator, table=replace(operator.table, packed=True))
        return operator

    return graph.with_operators(map(packed, graph.operators))


def candidates(graph: Graph, weights: Weights, gpu: Architecture) -> set[Constant]:
    """Gives the matrices that may be packed. For "auto", those are the ones whose time the memory bus decides."""
    linears = [linear for linear in graph.operators if isinstance(linear, Linear) and weights != "plain"]
    if weights == "auto":
        if not graph.is_decoder or not linears:
            return set()
        *body, _ = sizes = [linear.streamed.size_in_bytes for linear in linears]
        if sum(sizes) <= gpu.l2_megabytes << 20:
            return set()
        # Where the syncs take longer than the memory bus does, decoding the weights would only add to them.
        sync_bytes = gpu.terabytes_a_second * 1e12 * SYNC_SECONDS
        min_bytes = sync_bytes if sum(body) < len(body) * sync_bytes else 0
        # Each stage of an ExpertDown has other inputs, so it can't decode its stages as fast as they come.
        linears = [
            linear
            for linear in linears
            if linear.streamed.size_in_bytes >= min_bytes and not isinstance(linear, ExpertDown)
        ]
    return {linear.streamed for linear in linears if not linear.streamed.quantisation}


def _share_of_spills(matrix: Constant) -> float:
    """Estimates it from groups of rows that are spread over the matrix, as rank 0 has them."""
    places = (np.arange(SAMPLED_GROUPS) + 0.5) / SAMPLED_GROUPS
    firsts = np.unique((places * matrix.rows // GROUP_ROWS).astype(int)) * GROUP_ROWS
    rows = (firsts[:, None] + np.arange(GROUP_ROWS)).reshape(-1)
    with np.errstate(all="ignore"):
        bits = matrix.read(rows[rows < matrix.rows]).astype(DTYPES["BF16"]).view(np.uint16)
    return float(np.mean(_runtime.pack_and_decode(bits)[1] > _runtime.MAX_ESCAPES))
