"""The changes that are worth a trial, each of one choice."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, get_args

from mpkc.ir.choices import Choices, Weights
from mpkc.ir.graph import Graph
from mpkc.ops.linear import Linear
from mpkc.passes.graph.pack_weights import candidates
from mpkc.target import Architecture

MOST_SHAPES = 5  # of linears, by their bytes


def changes(
    graph: Graph, gpu: Architecture, start: Choices, dtype: str, rows: int, most_workers: int | None
) -> Iterator[tuple[str, Any]]:
    assert start.workers
    most_workers = most_workers or start.workers
    kinds = get_args(Weights) if dtype == "bf16" else ()
    weights = {frozenset(candidates(graph, own, gpu)): own for own in (*kinds, start.weights)}  # that differ
    others: dict[str, list[Any]] = {
        "workers": sorted({most_workers, max(min(start.workers, most_workers) * 15 // 16, 1)}),
        "weights": list(weights.values()),
        "hand_over": ["data", "tile"] if rows == 1 else [],
        "loads_in_flight": [1, 2, 3, 4],
        "ring_pages": [own for own in (8, Choices.ring_pages) if own > start.loads_in_flight],
        "attention_spans": [2, 4, 16],
    }
    yield from ((name, own) for name, values in others.items() for own in values if own != getattr(start, name))
    linears, sizes = {}, Counter[str]()
    for own in graph.operators:
        if type(own) is Linear:
            linears[own.shape] = own
            sizes[own.shape] += own.streamed.size_in_bytes
    for shape, _ in sizes.most_common(MOST_SHAPES):
        linear = linears[shape]
        groups, tiles = linear.pass_settings(rows, start.workers).gemm.groups, len(linear.tiles(rows, start.workers))
        if groups > 1:
            yield "pass_groups", {shape: groups // 2}
        if tiles > linear.segments and not linear.argmax:
            yield "tiles", {shape: tiles // 2}
