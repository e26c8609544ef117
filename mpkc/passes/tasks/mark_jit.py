"""Chooses the tasks that schedulers hand out at run time. All that one event releases are launched alike."""

from collections import Counter
from dataclasses import replace

from mpkc.ir.tgraph import Event, TGraph
from mpkc.target import Launch


def mark_jit(tgraph: TGraph, launch: Launch) -> TGraph:
    """A hybrid marks data-dependent tasks, and those that inherit their uneven ends: all up to the next barrier."""
    if launch == "aot":
        return tgraph
    # MoE tasks balance themselves, and need every worker once.
    placed = {
        task
        for event in tgraph.events
        if any(tgraph.tasks[consumer].routing for consumer in event.consumers)
        for task in event.consumers
    }
    if launch == "jit":
        return replace(tgraph, jit=frozenset(tgraph.order) - placed)
    sizes = Counter(task.operator for task in tgraph.tasks)

    def is_barrier(event: Event) -> bool:
        """Tells whether the event waits for the whole of each operator that triggers it."""
        producing = Counter(tgraph.tasks[task].operator for task in event.producers)
        return all(count == sizes[operator] for operator, count in producing.items())

    jit: set[int] = set()
    for event in tgraph.events:
        inherits = not jit.isdisjoint(event.producers) and not is_barrier(event)
        if inherits or any(tgraph.tasks[task].data_dependent for task in event.consumers):
            jit |= event.consumers - placed
    return replace(tgraph, jit=frozenset(jit))
