"""For --balance static: an expert task's share is fixed ahead of time, whatever the router chooses."""

from dataclasses import replace

from mpkc.ir.graph import Graph
from mpkc.ops.experts import ExpertLinear


def balance_statically(graph: Graph) -> Graph:
    return graph.with_operators(
        replace(own, static=True) if isinstance(own, ExpertLinear) else own for own in graph.operators
    )
