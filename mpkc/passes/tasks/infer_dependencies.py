"""Orders two tasks iff their regions overlap and one writes, leaving out the pairs that other paths imply.

The pairs are counted and never built: an event here stands for all the pairs that end in one task.
"""

from dataclasses import replace
from functools import cache

from mpkc.ir.regions import TaskSet, members, union
from mpkc.ir.tgraph import Event, TGraph


def infer_dependencies(tgraph: TGraph) -> TGraph:
    first_of: dict[int | None, int] = {}
    for index, task in enumerate(tgraph.tasks):
        first_of.setdefault(task.operator, index)
    ancestors: list[TaskSet] = []

    @cache
    def with_ancestors(first: int, tiles: TaskSet) -> TaskSet:
        # Most tiles of an operator hold the very same set of ancestors, which is then united once.
        distinct = {id(found): found for found in (ancestors[first + tile] for tile in members(tiles))}
        return tiles << first | union(distinct.values())

    @cache
    def as_set(first: int, tiles: TaskSet) -> frozenset[int]:
        return frozenset(first + tile for tile in members(tiles))

    events = []
    pairs = direct_pairs = 0
    for index, remaining in enumerate(tgraph.conflicts()):
        pairs += remaining.bit_count()
        reached = 0
        direct: list[frozenset[int]] = []
        # The latest operator goes first: nothing that remains can imply its tasks, and they don't imply one another.
        while remaining:
            first = first_of[tgraph.tasks[remaining.bit_length() - 1].operator]
            tiles = remaining >> first
            direct.append(as_set(first, tiles))
            reached = union([reached, with_ancestors(first, tiles)])
            remaining ^= remaining & reached
        ancestors.append(reached)
        if direct:
            producers = direct[0] if len(direct) == 1 else frozenset[int]().union(*direct)
            events.append(Event(producers, frozenset([index])))
            direct_pairs += len(producers)
    return replace(tgraph, events=tuple(events), pairs=pairs, direct_pairs=direct_pairs)
