"""Orders tasks breadth first, so that those waiting for one event are a contiguous range."""

from dataclasses import replace

from mpkc.ir.tgraph import Event, TGraph


def linearize(tgraph: TGraph) -> TGraph:
    """The tGraph must be normalized, so that a task triggers at most one event and waits for at most one."""
    triggers = tgraph.triggers()
    waiting = frozenset[int]().union(*(event.consumers for event in tgraph.events))
    unplaced_producers = [len(event.producers) for event in tgraph.events]
    tasks = range(len(tgraph.tasks))
    order = [task for task in tasks if task not in waiting]
    events = []
    # The list grows while it is read: an event appends its consumers once all its producers have been passed.
    for task in order:
        if (number := triggers.get(task)) is not None:
            unplaced_producers[number] -= 1
            if not unplaced_producers[number]:
                events.append(tgraph.events[number])
                order += sorted(events[-1].consumers)
    end = Event.between((task for task in tasks if task not in triggers), ())
    return replace(tgraph, events=(*events, end), order=tuple(order))
