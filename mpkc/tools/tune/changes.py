"""Lists the changes that are worth a trial. Each changes one choice."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, get_args

from mpkc.ir.choices import Choices, Weights
from mpkc.ir.graph import Graph
from mpkc.ops.linear import Linear
from mpkc.passes.graph.pack_weights import candidates
from mpkc.target import Architecture

MAX_SHAPES = 5  # Only the linear shapes with the most bytes are tuned.


def changes(
    graph: Graph, gpu: Architecture, start: Choices, dtype: str, rows: int, max_workers: int | None
) -> Iterator[tuple[str, Any]]:
    assert start.workers
    max_workers = max_workers or start.workers
    kinds = get_args(Weights) if dtype == "bf16" else ()
    weights = {frozenset(candidates(graph, kind, gpu)): kind for kind in (*kinds, start.weights)}
    others: dict[str, list[Any]] = {
        "workers": sorted({max_workers, max(min(start.workers, max_workers) * 15 // 16, 1)}),
        "weights": list(weights.values()),
        "hand_over": ["data", "tile"] if rows == 1 else [],
        "loads_in_flight": [1, 2, 3, 4],
        "ring_pages": [stages for stages in (8, Choices.ring_pages) if stages > start.loads_in_flight],
        "attention_spans": [2, 4, 16],
    }
    yield from ((name, value) for name, values in others.items() for value in values if value != getattr(start, name))
    linears, sizes = {}, Counter[str]()
    for operator in graph.operators:
        if type(operator) is Linear:
            linears[operator.shape] = operator
            sizes[operator.shape] += operator.streamed.size_in_bytes
    for shape, _ in sizes.most_common(MAX_SHAPES):
        linear = linears[shape]
        groups, tiles = linear.pass_settings(rows, start.workers).gemm.groups, len(linear.tiles(rows, start.workers))
        if groups > 1:
            yield "pass_groups", {shape: groups // 2}
        if tiles > linear.segments and not linear.argmax:
            yield "tiles", {shape: tiles // 2}
