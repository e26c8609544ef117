"""Leaves each task at most one event to wait for and one to trigger, so that its descriptor has a fixed size."""

from dataclasses import replace

import networkx as nx

from mpkc.ir.tgraph import Event, Task, TGraph


def normalize(tgraph: TGraph) -> TGraph:
    if all(sum(map(len, side)) == len(frozenset().union(*side)) for side in zip(*tgraph.events, strict=True)):
        return tgraph
    count = len(tgraph.tasks)
    # Tasks are their index, and events are negative.
    network: nx.DiGraph[int] = nx.DiGraph()
    network.add_nodes_from(range(count))
    for index, event in enumerate(tgraph.events):
        network.add_edges_from((task, ~index) for task in event.producers)
        network.add_edges_from((~index, task) for task in event.consumers)

    next_task, next_event = count, len(tgraph.events)
    # Waiting for several events is the mirror image of triggering several.
    for _ in range(2):
        for task in range(count):
            if len(events := list(network.successors(task))) > 1:
                network.add_edge(task, ~next_event)
                for original in events:
                    network.remove_edge(task, original)
                    nx.add_path(network, [~next_event, next_task, original])
                    next_task += 1
                next_event += 1
        network = network.reverse()

    return replace(
        tgraph,
        tasks=tgraph.tasks + (Task(),) * (next_task - count),
        events=tuple(Event.between(network.predecessors(~i), network.successors(~i)) for i in range(next_event)),
    )
