"""Cuts each operator into tasks, and records the regions that they touch."""

from mpkc.ir.graph import Graph
from mpkc.ir.regions import Access
from mpkc.ir.tgraph import Task, TGraph
from mpkc.passes.plan_memory import MemoryPlan


def tile(graph: Graph, memory: MemoryPlan, rows: int, workers: int) -> TGraph:
    """KV caches need no regions. A narrow step reads only what earlier steps wrote, and in a wide one the task that
    appends a row's key also writes its query.
    """
    tasks = []
    for index, operator in enumerate(graph.operators):
        for number, region in enumerate(operator.tiles(rows, workers)):
            accesses = [Access(memory.buffers[value], read, False) for value, read in operator.regions_read(region)]
            if operator.output in memory.buffers:
                accesses.append(Access(memory.buffers[operator.output], region, True))
            cost = operator.cost(region)
            tasks.append(Task(index, number, region, cost, tuple(accesses), operator.data_dependent, operator.pooled))
    return TGraph(rows, tuple(tasks))
