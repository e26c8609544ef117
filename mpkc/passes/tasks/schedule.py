"""Deals tasks to workers ahead of time. A worker runs its own in the linear order, so no wait can be circular."""

from collections import defaultdict
from dataclasses import replace

from mpkc.ir.tgraph import TGraph


def schedule(tgraph: TGraph, workers: int) -> TGraph:
    """Spreads each wave over different workers, its largest tiles to those that are expected to be free first.

    A task's cost stands for its time. So operators that can run side by side get different workers.
    """
    of_wave = defaultdict(list)
    for index in tgraph.order:
        if index not in tgraph.jit:
            task = tgraph.tasks[index]
            of_wave[task.operator if task.wave is None else task.wave].append(index)
    awaited, triggered = tgraph.waits(), tgraph.triggers()
    # The put and the sum of a tile stay with its matmul, so that no other tile's work comes between them.
    leaders = {
        task: min(event.producers) for event in tgraph.events if len(event.producers) == 1 for task in event.consumers
    }
    free_at, fires_at = [0] * workers, [0] * len(tgraph.events)
    chosen: list[int | None] = [None] * len(tgraph.tasks)
    for indices in of_wave.values():
        indices.sort(key=lambda index: (-tgraph.tasks[index].cost, index))
        for first in range(0, len(indices), workers):
            soonest = sorted(range(workers), key=free_at.__getitem__)
            for index, worker in zip(indices[first : first + workers], soonest, strict=False):
                if tgraph.tasks[index].exchange and index in leaders:
                    worker = worker if (leader := chosen[leaders[index]]) is None else leader
                chosen[index] = worker
                start = max(free_at[worker], fires_at[awaited[index]] if index in awaited else 0)
                free_at[worker] = start + tgraph.tasks[index].cost
                fires_at[triggered[index]] = max(fires_at[triggered[index]], free_at[worker])
    return replace(tgraph, workers=tuple(chosen))
