"""Merges events that one task would both trigger. Consumers then wait a little longer, and need no empty task."""

from dataclasses import replace

import networkx as nx

from mpkc.ir.tgraph import Event, TGraph


def merge_triggers(tgraph: TGraph) -> TGraph:
    # Events are linked if they share a producer.
    links: nx.Graph[int] = nx.empty_graph(len(tgraph.events))
    first_triggered: dict[int, int] = {}
    for number, event in enumerate(tgraph.events):
        others = {first_triggered.setdefault(task, number) for task in event.producers}
        links.add_edges_from((number, other) for other in others)
    events: list[Event] = []
    for component in nx.connected_components(links):
        linked = [tgraph.events[number] for number in sorted(component)]
        merged = Event(*(frozenset[int]().union(*side) for side in zip(*linked, strict=True)))
        # While program order stays a valid order, there is no cycle.
        events += [merged] if max(merged.producers) < min(merged.consumers) else linked
    return replace(tgraph, events=tuple(events))
