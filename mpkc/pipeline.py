"""The passes, in order."""

from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path

from mpkc.codegen.plan import Plan
from mpkc.ir.graph import Graph
from mpkc.ir.tgraph import TGraph
from mpkc.passes.add_sampling import add_sampling
from mpkc.passes.fuse_events import fuse_events
from mpkc.passes.fuse_formulas import fuse_formulas
from mpkc.passes.fuse_norms import fuse_norms
from mpkc.passes.infer_dependencies import infer_dependencies
from mpkc.passes.linearize import linearize
from mpkc.passes.merge_triggers import merge_triggers
from mpkc.passes.normalize import normalize
from mpkc.passes.pack_qkv import pack_qkv
from mpkc.passes.plan_memory import plan_memory
from mpkc.passes.schedule import schedule
from mpkc.passes.tie_weights import tie_weights
from mpkc.passes.tile import tile
from mpkc.passes.verify import verify
from mpkc.target import Target

GRAPH_PASSES = (tie_weights, fuse_formulas, fuse_norms, pack_qkv, add_sampling)
TGRAPH_PASSES = (infer_dependencies, fuse_events, merge_triggers, normalize, linearize)

Dump = Callable[[str, Graph | TGraph], None]


def make_plan(graph: Graph, target: Target, dtype: str, max_batch: int, dump_folder: Path | None = None) -> Plan:
    dump: Dump = partial(_dump, dump_folder, count())
    graph.verify("import")
    dump("import", graph)
    for rewrite in GRAPH_PASSES:
        graph = rewrite(graph)
        graph.verify(rewrite.__name__)
        dump(rewrite.__name__, graph)

    memory = plan_memory(graph, target.workers)
    tgraphs = []
    # A single row has a graph of its own; any other count uses the power of two that holds the whole batch.
    for rows in sorted({1, 1 << (max_batch - 1).bit_length()}):
        tgraph = tile(graph, memory, rows, target.workers)
        for step in TGRAPH_PASSES:
            tgraph = step(tgraph)
            dump(f"rows{rows}-{step.__name__}", tgraph)
        tgraph = schedule(tgraph, target.workers)
        dump(f"rows{rows}-schedule", tgraph)
        verify(tgraph)
        tgraphs.append(tgraph)
    return Plan(graph, memory, tuple(tgraphs), target, dtype)


def _dump(folder: Path | None, numbers: "count[int]", name: str, ir: Graph | TGraph) -> None:
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{next(numbers):02}-{name}.txt").write_text(str(ir), encoding="utf-8")
