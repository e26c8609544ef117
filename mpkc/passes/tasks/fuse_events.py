"""Merges events with equal consumers, and events with equal producers, to a fixed point. No order changes."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from mpkc.ir.tgraph import Event, TGraph


def fuse_events(tgraph: TGraph) -> TGraph:
    events = list(tgraph.events)
    while True:
        by_consumers = _unite((event.consumers, event.producers) for event in events)
        by_producers = _unite((producers, consumers) for consumers, producers in by_consumers.items())
        if len(by_producers) == len(events):
            return replace(tgraph, events=tuple(events))
        events = [Event(producers, consumers) for producers, consumers in by_producers.items()]


def _unite(sides: Iterable[tuple[frozenset[int], frozenset[int]]]) -> dict[frozenset[int], frozenset[int]]:
    """Unites the second sides of all that have an equal first side."""
    groups = defaultdict(list)
    for shared, other in sides:
        groups[shared].append(other)
    return {shared: first.union(*rest) if rest else first for shared, (first, *rest) in groups.items()}
