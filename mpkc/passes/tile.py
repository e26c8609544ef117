"""Cuts each operator into tasks, and records the regions that they touch."""

from mpkc.ir.graph import Graph
from mpkc.ir.regions import Access, Region
from mpkc.ir.tgraph import Task, TGraph
from mpkc.passes.plan_memory import MemoryPlan

WHOLE = Region(0, 1, 0, 2**31)
EXPERT_LISTS = 2**31  # stands for the shared memory in which workers keep them


def tile(graph: Graph, memory: MemoryPlan, rows: int, workers: int) -> TGraph:
    """KV caches need no regions. A narrow step reads only what earlier steps wrote, and in a wide one the task that
    appends a row's key also writes its query.
    """
    tasks = []
    for index, (operator, extent) in enumerate(zip(graph.operators, graph.extents(rows, workers), strict=True)):
        wave = graph.shares[index].wave if graph.shares else index
        for number, region in enumerate(operator.tiles(*extent)):
            reads, written = operator.regions_read(region), region
            if graph.is_general:
                # An index may be anything there, so a task waits for all that write a tensor. Their tiles are disjoint.
                reads, written = [(value, WHOLE) for value in operator.inputs()], Region(0, 1, number, 1)
            accesses = [Access(memory.buffers[value], read, False) for value, read in reads]
            if operator.output in memory.buffers:
                accesses.append(Access(memory.buffers[operator.output], written, True))
            if operator.routing:
                accesses.append(Access(EXPERT_LISTS, WHOLE, operator.routing == "lists"))
            traits = operator.data_dependent, operator.pooled, wave, operator.routing, operator.exchange
            tasks.append(Task(index, number, region, operator.cost(region), tuple(accesses), *traits))
    return TGraph(rows, tuple(tasks))
