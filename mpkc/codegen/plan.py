"""All that the passes decided."""

from dataclasses import dataclass

from mpkc.ir.graph import Graph
from mpkc.ir.tgraph import TGraph
from mpkc.passes.plan_memory import MemoryPlan
from mpkc.target import Target


@dataclass(frozen=True)
class Plan:
    graph: Graph
    memory: MemoryPlan
    tgraphs: tuple[TGraph, ...]  # by rising row count
    target: Target
    dtype: str
