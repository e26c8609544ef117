"""Gives each activation a buffer. Reuse keeps the few that are live in L2."""

from collections import defaultdict
from dataclasses import dataclass

from mpkc.ir.graph import Graph
from mpkc.ir.values import Activation


@dataclass(frozen=True, eq=False)
class MemoryPlan:
    buffers: dict[Activation, int]
    row_bytes: tuple[int, ...]  # of each buffer


def plan_memory(graph: Graph, workers: int, rest: int = 0) -> MemoryPlan:
    """Only values of one shape share a buffer, so equal regions are equal addresses.

    A buffer is not reused by the `rest` operators that follow its last reader.
    """
    last_use = {value: operator for operator in graph.operators for value in operator.inputs()}
    buffers: dict[Activation, int] = {}
    row_bytes: list[int] = []
    free: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
    for index, operator in enumerate(graph.operators):
        if operator.output in last_use:
            size = operator.output_row_bytes(workers)
            # The one that has been free the longest is the least likely to add an event.
            if pool := free[operator.output.width, size]:
                buffers[operator.output] = pool.pop(0)
            else:
                buffers[operator.output] = len(row_bytes)
                row_bytes.append(size)
        reader = graph.operators[max(index - rest, 0)]
        for value in reader.inputs() if index >= rest else ():
            if last_use[value] is reader:
                free[value.width, row_bytes[buffers[value]]].append(buffers[value])
    return MemoryPlan(buffers, tuple(row_bytes))
