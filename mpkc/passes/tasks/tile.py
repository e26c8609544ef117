"""Cuts each operator into tasks, and records the regions that they touch."""

from mpkc.ir.graph import Graph
from mpkc.ir.plan import MemoryPlan
from mpkc.ir.regions import Access, Region
from mpkc.ir.tgraph import Task, TGraph
from mpkc.support.limits import MOST_TASKS, require_within

WHOLE = Region(0, 2**31, 0, 2**31)
EXPERT_LISTS = 2**31  # stands for the shared memory in which workers keep them


def tile(graph: Graph, memory: MemoryPlan, rows: int, workers: int, whole_events: bool = False) -> TGraph:
    """KV caches need no regions. A narrow step reads only what earlier steps wrote, and in a wide one the task that
    appends a row's key also writes its query. With `whole_events`, a task waits for all tiles of its inputs.
    """
    tasks: list[Task] = []
    for index, (operator, extent) in enumerate(zip(graph.operators, graph.extents(rows, workers), strict=True)):
        wave = graph.shares[index].wave if graph.shares else index + operator.beside_next
        polls = frozenset(memory.buffers[value] for value in operator.polled_inputs())
        overwrites = [Access(memory.buffers[value], WHOLE, True) for value in operator.overwritten()]
        regions = operator.tiles(*extent)
        require_within(len(tasks) + len(regions), MOST_TASKS, "a step has {} tasks or more")
        for number, region in enumerate(regions):
            reads, written = operator.regions_read(region), region
            if graph.is_general:
                # An index may be anything there, so a task waits for all that write a tensor. Their tiles are disjoint.
                reads, written = [(value, WHOLE) for value in operator.inputs()], Region(0, 1, number, 1)
            accesses = [Access(memory.buffers[value], WHOLE if whole_events else read, False) for value, read in reads]
            accesses += overwrites
            if operator.output in memory.buffers:
                accesses.append(Access(memory.buffers[operator.output], written, True))
            if operator.routing:
                accesses.append(Access(EXPERT_LISTS, WHOLE, operator.routing == "lists"))
            traits = operator.data_dependent, operator.pooled, wave, operator.routing, operator.exchange, polls
            tasks.append(Task(index, number, region, operator.cost(region), tuple(accesses), *traits))
    return TGraph(rows, tuple(tasks))
