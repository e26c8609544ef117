"""For --balance static: an expert task's share is fixed ahead of time, whatever the router chooses."""

from dataclasses import replace

from mpkc.ir.graph import Graph
from mpkc.ops.experts import ExpertLinear


def balance_statically(graph: Graph) -> Graph:
    return graph.with_operators(
        replace(operator, static=True) if isinstance(operator, ExpertLinear) else operator
        for operator in graph.operators
    )
