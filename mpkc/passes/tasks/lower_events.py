"""Drops the counters that polling makes needless.

A poll orders its data and nothing else, so no buffer of the graph is reused, and the last event takes in every worker.
"""

from dataclasses import replace

from mpkc.ir.tgraph import Event, TGraph


def lower_events(tgraph: TGraph) -> TGraph:
    """Drops the events of which every consumer polls. Tasks keep their workers and their order."""
    *earlier, last, end = (
        event
        for event in tgraph.events
        if not event.consumers or not all(tgraph.tasks[task].polls for task in event.consumers)
    )
    triggering = {task for event in (*earlier, last, end) for task in event.producers}
    finals = {tgraph.workers[task]: task for task in tgraph.order if task not in last.consumers}
    joined = Event(last.producers | (set(finals.values()) - triggering), last.consumers)
    return replace(tgraph, events=(*earlier, joined, end))
