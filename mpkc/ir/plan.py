"""All that the passes decided."""

from dataclasses import dataclass
from typing import NamedTuple

from mpkc.ir.choices import Choices
from mpkc.ir.graph import Graph
from mpkc.ir.tgraph import TGraph
from mpkc.ir.values import Activation
from mpkc.target import Target


@dataclass(frozen=True, eq=False)
class MemoryPlan:
    buffers: dict[Activation, int]
    row_bytes: tuple[int, ...]  # of each buffer; in a general program, all its bytes
    polled: frozenset[int] = frozenset()


class Stage(NamedTuple):
    """What a pass left of a tGraph."""

    name: str
    tasks: int
    events: int

    @staticmethod
    def of(name: str, tgraph: TGraph) -> "Stage":
        return Stage(name, len(tgraph.tasks), len(tgraph.events))


@dataclass(frozen=True)
class Bucket:
    """What runs a step of up to `tgraph.rows` rows."""

    graph: Graph
    memory: MemoryPlan
    tgraph: TGraph
    stages: tuple[Stage, ...]


@dataclass(frozen=True)
class Plan:
    buckets: tuple[Bucket, ...]  # by rising row count, or one for each of a general program's sizes
    target: Target
    dtype: str
    choices: Choices
    source: Graph | None = None  # before those were applied, if it can be tuned
    rewrites: tuple[tuple[str, int], ...] = ()  # each pass over the Graph, and the operators that it left
    notes: tuple[str, ...] = ()  # why a faster form wasn't taken

    @property
    def graph(self) -> Graph:
        """That of narrow steps. Wide ones use the same weights and caches."""
        return self.buckets[0].graph
