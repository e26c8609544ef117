"""All that the passes decided."""

from dataclasses import dataclass

from mpkc.choices import Choices
from mpkc.ir.graph import Graph
from mpkc.ir.tgraph import TGraph
from mpkc.passes.plan_memory import MemoryPlan
from mpkc.target import Target


@dataclass(frozen=True)
class Bucket:
    """What runs a step of up to `tgraph.rows` rows."""

    graph: Graph
    memory: MemoryPlan
    tgraph: TGraph


@dataclass(frozen=True)
class Plan:
    buckets: tuple[Bucket, ...]  # by rising row count, or one for each of a general program's sizes
    target: Target
    dtype: str
    choices: Choices
    source: Graph | None = None  # before those were applied, if it can be tuned

    @property
    def graph(self) -> Graph:
        """That of narrow steps. Wide ones use the same weights and caches."""
        return self.buckets[0].graph
