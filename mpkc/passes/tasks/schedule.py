"""Deals tasks to workers ahead of time. A worker runs its own in the linear order, so no wait can be circular."""

from collections import defaultdict
from dataclasses import replace

from mpkc.ir.tgraph import TGraph


def schedule(tgraph: TGraph, workers: int) -> TGraph:
    """Spreads each wave over different workers, its largest tiles to those that have streamed the least."""
    of_wave = defaultdict(list)
    for index, task in enumerate(tgraph.tasks):
        if index not in tgraph.jit:
            of_wave[task.operator if task.wave is None else task.wave].append(index)
    # The put and the sum of a tile stay with its matmul, so that no other tile's work comes between them.
    leaders = {
        task: min(event.producers) for event in tgraph.events if len(event.producers) == 1 for task in event.consumers
    }
    loads = [0] * workers
    chosen: list[int | None] = [None] * len(tgraph.tasks)
    for indices in of_wave.values():
        indices.sort(key=lambda index: -tgraph.tasks[index].cost)
        for first in range(0, len(indices), workers):
            idlest = sorted(range(workers), key=loads.__getitem__)
            for index, worker in zip(indices[first : first + workers], idlest, strict=False):
                if tgraph.tasks[index].exchange and index in leaders:
                    worker = worker if (leader := chosen[leaders[index]]) is None else leader
                chosen[index] = worker
                loads[worker] += tgraph.tasks[index].cost
    return replace(tgraph, workers=tuple(chosen))
