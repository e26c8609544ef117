"""Drops the counters that polling, or the order of a worker's queue, makes needless."""

from dataclasses import replace

from mpkc.ir.tgraph import Event, TGraph


def lower_events(tgraph: TGraph) -> TGraph:
    """Tasks keep their workers and their order. A tGraph with nothing to drop is returned itself."""
    if any(task.polls for task in tgraph.tasks):
        tgraph = _without_polled_events(tgraph)
    kept = tuple(event for event in tgraph.events if not _is_local(event, tgraph))
    return tgraph if len(kept) == len(tgraph.events) else replace(tgraph, events=kept)


def _is_local(event: Event, tgraph: TGraph) -> bool:
    """A tile's matmul, put and sum run on one worker, whose barriers order them without a trip to a counter.

    That holds only for tasks like those of an all-reduce, of which the loader copies no input.
    """
    if len(event.producers) != 1 or len(event.consumers) != 1:
        return False
    (producer,), (consumer,) = event
    return bool(tgraph.tasks[consumer].exchange) and tgraph.workers[producer] == tgraph.workers[consumer]


def _without_polled_events(tgraph: TGraph) -> TGraph:
    """Drops the events of which every consumer polls.

    A poll orders its data and nothing else, so no buffer is reused, and the last event takes in every worker.
    """
    *earlier, last, end = (
        event
        for event in tgraph.events
        if not event.consumers or not all(tgraph.tasks[task].polls for task in event.consumers)
    )
    triggering = {task for event in (*earlier, last, end) for task in event.producers}
    finals = {tgraph.workers[task]: task for task in tgraph.order if task not in last.consumers}
    joined = Event(last.producers | (set(finals.values()) - triggering), last.consumers)
    return replace(tgraph, events=(*earlier, joined, end))
