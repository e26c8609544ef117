"""Orders tasks breadth first, so that those waiting for one event are a contiguous range."""

from dataclasses import replace

import networkx as nx

from mpkc.ir.tgraph import Event, TGraph


def linearize(tgraph: TGraph) -> TGraph:
    network = tgraph.network()
    tasks = range(len(tgraph.tasks))
    # An event joins a generation once all its producers are placed.
    generations = nx.topological_generations(network)
    events = [node for generation in generations for node in generation if isinstance(node, Event)]
    order = [task for task in tasks if not network.in_degree(task)]
    order += [task for event in events for task in sorted(event.consumers)]
    end = Event.between((task for task in tasks if not network.out_degree(task)), ())
    return replace(tgraph, events=(*events, end), order=tuple(order))
