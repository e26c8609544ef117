"""Merges events that one task would both trigger. Consumers then wait a little longer, and need no empty task."""

from dataclasses import replace

import networkx as nx

from mpkc.ir.tgraph import Event, Node, TGraph


def merge_triggers(tgraph: TGraph) -> TGraph:
    triggers: nx.Graph[Node] = nx.Graph((task, event) for event in tgraph.events for task in event.producers)
    places = {event: place for place, event in enumerate(tgraph.events)}
    events: list[Event] = []
    for component in nx.connected_components(triggers):
        own = sorted((node for node in component if isinstance(node, Event)), key=places.__getitem__)
        merged = Event.between(
            (task for event in own for task in event.producers), (task for event in own for task in event.consumers)
        )
        # While program order stays a valid order, there is no cycle.
        events += [merged] if max(merged.producers) < min(merged.consumers) else own
    return replace(tgraph, events=tuple(events))
