"""The passes on tasks and events, against the literal algorithm that starts from one event for each pair."""

import random
from dataclasses import replace
from itertools import combinations, pairwise

import networkx as nx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpkc.errors import InternalError
from mpkc.ir.regions import Access, Region
from mpkc.ir.tgraph import Event, Task, TGraph
from mpkc.passes.tasks.fuse_events import fuse_events
from mpkc.passes.tasks.infer_dependencies import infer_dependencies
from mpkc.passes.tasks.linearize import linearize
from mpkc.passes.tasks.merge_triggers import merge_triggers
from mpkc.passes.tasks.normalize import normalize
from mpkc.passes.tasks.schedule import schedule
from mpkc.passes.tasks.verify import verify

ROWS, COLUMNS = 3, 12


def random_tasks(seed, operators, most_tiles, buffers):
    """Each operator cuts one buffer into tiles, and each tile reads rectangles of others. Buffers are reused."""
    rng, tasks = random.Random(seed), []

    def cuts(size, most):
        return pairwise([0, *sorted(rng.sample(range(1, size), rng.randrange(most))), size])

    for operator in range(operators):
        written, *read = rng.sample(range(buffers), rng.randint(1, 3))
        reach = {buffer: rng.choice(["tile", "all", "any"]) for buffer in read}
        columns = list(cuts(COLUMNS, most_tiles))
        for tile in [Region(a, b - a, c, d - c) for a, b in cuts(ROWS, 2) for c, d in columns]:
            column = rng.randrange(COLUMNS)
            regions = {
                "tile": tile,
                "all": Region(0, ROWS, 0, COLUMNS),
                "any": Region(rng.randrange(ROWS), 1, column, 2),
            }
            accesses = [
                Access(written, tile, True),
                *(Access(buffer, regions[reach[buffer]], False) for buffer in read),
            ]
            tasks.append(Task(operator, 0, tile, rng.randrange(100), tuple(accesses)))
    return TGraph(ROWS, tuple(tasks))


SEEDS = st.integers(0, 2**32)
WIDE = st.builds(random_tasks, SEEDS, st.integers(1, 7), st.just(12), st.integers(3, 8))
DEEP = st.builds(random_tasks, SEEDS, st.integers(10, 35), st.just(2), st.integers(3, 6))
GRAPHS = WIDE | DEEP


def literal_pairs(tgraph):
    def cells(task, only_written):
        return {
            (buffer, row, column)
            for buffer, region, writes in task.accesses
            if writes or not only_written
            for row in range(region.row, region.row + region.rows)
            for column in range(region.column, region.column + region.columns)
        }

    touched, written = ([cells(task, only) for task in tgraph.tasks] for only in (False, True))
    pairs = combinations(range(len(tgraph.tasks)), 2)
    return {(a, b) for a, b in pairs if written[a] & touched[b] or touched[a] & written[b]}


def literal_fusion(pairs):
    events = [Event.between([a], [b]) for a, b in sorted(pairs)]
    while True:
        count = len(events)
        for side in ("consumers", "producers"):
            kept = []
            for event in events:
                twin = next((other for other in kept if getattr(other, side) == getattr(event, side)), None)
                kept = [other for other in kept if other is not twin]
                kept.append(
                    Event(event.producers | twin.producers, event.consumers | twin.consumers) if twin else event
                )
            events = kept
        if len(events) == count:
            return set(events)


def pairs_of(tgraph):
    return {(a, b) for event in tgraph.events for a in event.producers for b in event.consumers}


def order_of(pairs, count):
    """Which of the first `count` tasks run before which."""
    return {(a, b) for a, b in nx.transitive_closure_dag(nx.DiGraph(list(pairs))).edges if max(a, b) < count}


def finished(tgraph, workers):
    return schedule(linearize(normalize(merge_triggers(fuse_events(infer_dependencies(tgraph))))), workers)


@given(GRAPHS)
def test_dependencies_and_fusion_equal_the_literal_algorithm(tgraph):
    pairs = literal_pairs(tgraph)
    direct = set(nx.transitive_reduction(nx.DiGraph(list(pairs))).edges)
    inferred = infer_dependencies(tgraph)
    assert pairs_of(inferred) == direct
    assert (inferred.pairs, inferred.direct_pairs) == (len(pairs), len(direct))
    assert set(fuse_events(inferred).events) == literal_fusion(direct)


@given(GRAPHS)
def test_fusion_from_single_pairs_changes_no_pair(tgraph):
    pairs = literal_pairs(tgraph)
    fused = fuse_events(replace(tgraph, events=tuple(Event.between([a], [b]) for a, b in pairs)))
    assert pairs_of(fused) == pairs
    assert len({event.producers for event in fused.events}) == len({event.consumers for event in fused.events})
    assert len({event.producers for event in fused.events}) == len(fused.events)


@given(GRAPHS)
def test_normalization_keeps_the_order_with_one_event_each_way(tgraph):
    count, normal = len(tgraph.tasks), normalize(fuse_events(infer_dependencies(tgraph)))
    assert order_of(pairs_of(normal), count) == order_of(literal_pairs(tgraph), count)
    assert all(task.operator is None for task in normal.tasks[count:])
    for side in ("producers", "consumers"):
        members = [task for event in normal.events for task in getattr(event, side)]
        assert len(members) == len(set(members))


@given(GRAPHS, st.integers(1, 9), SEEDS)
def test_any_run_of_the_queues_ends_and_respects_every_pair(tgraph, workers, seed):
    plan, rng = finished(tgraph, workers), random.Random(seed)
    verify(plan)
    for event in plan.events[:-1]:
        first = min(map(plan.order.index, event.consumers))
        assert set(plan.order[first : first + len(event.consumers)]) == event.consumers

    queues = [[task for task in plan.order if plan.workers[task] == worker] for worker in range(workers)]
    needs = {task: event.producers for event in plan.events for task in event.consumers}
    times = {}
    while any(queues):
        assert not plan.events[-1].producers <= times.keys(), "the step ended early"
        ready = [queue for queue in queues if queue and needs.get(queue[0], set()) <= times.keys()]
        assert ready, "deadlock"
        times[rng.choice(ready).pop(0)] = len(times)
    assert all(times[a] < times[b] for a, b in literal_pairs(tgraph))


def test_operators_that_run_side_by_side_get_different_workers():
    def operator(number, costs, *read):
        tiles = [Region(0, 1, column, 1) for column in range(len(costs))]
        reads = [Access(buffer, Region(0, 1, 0, COLUMNS), False) for buffer in read]
        return [
            Task(number, 0, tile, cost, (Access(number, tile, True), *reads))
            for tile, cost in zip(tiles, costs, strict=True)
        ]

    # Two workers have streamed far more than the others, but all are free once the first operator has ended.
    tasks = [*operator(0, [90, 90, 1, 1]), *operator(1, [5, 5], 0), *operator(2, [5, 5], 0)]
    assert sorted(finished(TGraph(1, tuple(tasks)), 4).workers[4:]) == [0, 1, 2, 3]


@given(GRAPHS, SEEDS)
def test_the_verifier_notices_a_dropped_dependency(tgraph, seed):
    inferred = infer_dependencies(tgraph)
    if not inferred.events:
        return
    dropped = random.Random(seed).choice(sorted(pairs_of(inferred)))
    events = tuple(Event.between([a], [b]) for a, b in sorted(pairs_of(inferred) - {dropped}))
    with pytest.raises(InternalError, match="may run before"):
        verify(schedule(linearize(normalize(fuse_events(replace(tgraph, events=events)))), 3))


def test_the_verifier_notices_a_circular_queue_and_overlapping_tiles():
    whole = Region(0, 1, 0, 8)
    writers = tuple(Task(operator, accesses=(Access(0, whole, True),)) for operator in (0, 1))
    plan = finished(TGraph(1, writers), 1)
    verify(plan)
    with pytest.raises(InternalError, match="cycle"):
        verify(replace(plan, order=plan.order[::-1]))
    with pytest.raises(InternalError, match="two tasks of one operator"):
        verify(finished(TGraph(1, (writers[0], writers[0])), 2))
