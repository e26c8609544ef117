"""Proves, on every compile, that a finished TGraph has no race and no deadlock."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import combinations, pairwise

import networkx as nx

from mpkc.errors import InternalError
from mpkc.ir.regions import Access, TaskSet, earlier_conflicts
from mpkc.ir.tgraph import Event, Node, TGraph


def verify(tgraph: TGraph) -> None:
    network = tgraph.network()
    _check_form(tgraph, network)
    queues = defaultdict(list)
    for task in tgraph.order:
        if task not in tgraph.jit:
            queues[tgraph.workers[task]].append(task)
    _check_progress(queues.values(), network.copy())
    _check_routing(tgraph, queues.values())
    _check_order(tgraph, network)
    _check_ranks(tgraph, network)
    _check_tiles(tgraph)


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise InternalError(f"the plan is invalid: {fault}")


def _check_form(tgraph: TGraph, network: "nx.DiGraph[Node]") -> None:
    tasks = range(len(tgraph.tasks))
    _require(sorted(tgraph.order) == list(tasks), "the order doesn't list each task once")
    _require(all(network.in_degree(task) <= 1 for task in tasks), "a task waits for several events")
    _require(all(network.out_degree(task) == 1 for task in tasks), "a task doesn't trigger exactly one event")
    # So every task leads to the last event, and one step can't overlap the next.
    ends = [event for event in tgraph.events if not event.consumers]
    _require(ends == [tgraph.events[-1]], "the last event is not the only end")
    _require(all((tgraph.workers[task] is None) == (task in tgraph.jit) for task in tasks), "a task has no worker")
    places = {task: place for place, task in enumerate(tgraph.order)}
    for event in tgraph.events:
        _require(bool(event.producers), "an event has no producer")
        own = [places[task] for task in event.consumers]
        _require(not own or max(own) - min(own) + 1 == len(own), "an event's tasks are not contiguous")
        _require(len({task in tgraph.jit for task in event.consumers}) <= 1, "an event's tasks are not launched alike")


def _check_progress(queues: Iterable[list[int]], network: "nx.DiGraph[Node]") -> None:
    """A worker's pages are filled and freed in queue order, so the queues' edges cover their ownership too.

    Just-in-time tasks add no edge: they are handed out ready, have pages of their own, and a waiting worker takes them.
    """
    for queue in queues:
        network.add_edges_from(pairwise(queue))
    _require(nx.is_directed_acyclic_graph(network), "events and queues wait for one another in a cycle")


def _check_routing(tgraph: TGraph, queues: Iterable[list[int]]) -> None:
    """An operator that follows a list of experts comes just after the one that makes it."""
    _require(not any(tgraph.tasks[task].routing for task in tgraph.jit), "an expert task is handed out just in time")
    for queue in queues:
        wanted = None
        for task in (tgraph.tasks[index] for index in queue):
            if task.routing == "lists" and task.operator is not None:
                wanted = task.operator + 1
            _require(task.routing != "follows" or task.operator == wanted, "a worker lacks the list of its experts")


def _check_order(tgraph: TGraph, network: "nx.DiGraph[Node]") -> None:
    conflicts = tgraph.conflicts()
    before: dict[Event, TaskSet] = defaultdict(int)
    for node in nx.topological_sort(network):
        if isinstance(node, int):
            done = sum(before[event] for event in _events(network.predecessors(node)))
            if missing := conflicts[node] & ~done:
                _require(False, f"task {node} may run before task {missing.bit_length() - 1}, whose region it shares")
            for event in _events(network.successors(node)):
                before[event] |= done | 1 << node


def _check_ranks(tgraph: TGraph, network: "nx.DiGraph[Node]") -> None:
    """All ranks as one graph. They run the same one, so what precedes a put has run on all of them after its sum.

    A sum follows its own rank's put too, so the edges between ranks add no cycle.
    """
    exchanges = {index: task.exchange for index, task in enumerate(tgraph.tasks) if task.exchange}
    if not exchanges:
        return
    # Another rank's scheduler could queue what a waiting sum needs behind a waiting sum of its own.
    _require(not tgraph.jit, "a plan with all-reduces has tasks that are handed out just in time")
    accesses = [[Access(own.inbox, task.region, own.puts)] if (own := task.exchange) else [] for task in tgraph.tasks]
    conflicts = earlier_conflicts([(task.operator, own) for task, own in zip(tgraph.tasks, accesses, strict=True)])
    sums = sum(1 << index for index, own in exchanges.items() if not own.puts)
    puts = {(own.name, tgraph.tasks[index].tile): index for index, own in exchanges.items() if own.puts}
    here: dict[Node, TaskSet] = defaultdict(int)  # of events and puts
    everywhere: dict[Event, TaskSet] = defaultdict(int)
    for node in (node for node in nx.topological_sort(network) if isinstance(node, int)):
        waits, task = _events(network.predecessors(node)), tgraph.tasks[node]
        done, known = sum(here[event] for event in waits), sum(everywhere[event] for event in waits)
        if task.exchange and task.exchange.puts:
            here[node] = done
            _require(not conflicts[node] & sums & ~known, f"task {node} may overwrite what another rank has not read")
        elif task.exchange:
            put = puts[task.exchange.name, task.tile]
            _require(bool(done >> put & 1) and tgraph.tasks[put].region == task.region, f"task {node} lacks its put")
            known |= here.pop(put)
        for event in _events(network.successors(node)):
            here[event] |= done | 1 << node
            everywhere[event] |= known


def _events(nodes: Iterable[Node]) -> list[Event]:
    return [node for node in nodes if isinstance(node, Event)]


def _check_tiles(tgraph: TGraph) -> None:
    """Nothing orders the tasks of one operator, so they must not conflict, unless they divide a tile at run time."""
    of_operator: defaultdict[int | None, list[tuple[Access, ...]]] = defaultdict(list)
    for task in tgraph.tasks:
        if not task.pooled or task.accesses not in of_operator[task.operator]:
            of_operator[task.operator].append(task.accesses)
    for operator in {tuple(tasks) for tasks in of_operator.values()}:
        written = {access.buffer for task in operator for access in task if access.writes}
        shared: list[tuple[int, Access]] = [
            (tile, access) for tile, task in enumerate(operator) for access in task if access.buffer in written
        ]
        clash = any(i != j and a.conflicts_with(b) for (i, a), (j, b) in combinations(shared, 2))
        _require(not clash, "two tasks of one operator share a region that one writes")
