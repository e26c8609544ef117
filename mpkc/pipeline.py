"""The passes, in order."""

import gc
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, update_wrapper
from pathlib import Path

from mpkc import _runtime
from mpkc.errors import InternalError
from mpkc.ir.choices import Choices, HandOver
from mpkc.ir.graph import Graph
from mpkc.ir.plan import Bucket, MemoryPlan, Plan, Stage
from mpkc.ir.tgraph import TGraph
from mpkc.passes.graph.add_sampling import add_sampling
from mpkc.passes.graph.apply_choices import apply_choices
from mpkc.passes.graph.assign_storage import assign_storage
from mpkc.passes.graph.balance_statically import balance_statically
from mpkc.passes.graph.form_waves import form_waves
from mpkc.passes.graph.fuse_formulas import fuse_formulas
from mpkc.passes.graph.fuse_norms import fuse_norms
from mpkc.passes.graph.make_exact import make_exact
from mpkc.passes.graph.pack_qkv import pack_qkv
from mpkc.passes.graph.pack_weights import pack_weights
from mpkc.passes.graph.place_experts import place_experts
from mpkc.passes.graph.poll_inputs import poll_inputs
from mpkc.passes.graph.shard import shard
from mpkc.passes.graph.tie_weights import tie_weights
from mpkc.passes.graph.widen import widen
from mpkc.passes.tasks.fuse_events import fuse_events
from mpkc.passes.tasks.infer_dependencies import infer_dependencies
from mpkc.passes.tasks.linearize import linearize
from mpkc.passes.tasks.lower_events import lower_events
from mpkc.passes.tasks.mark_jit import mark_jit
from mpkc.passes.tasks.merge_triggers import merge_triggers
from mpkc.passes.tasks.normalize import normalize
from mpkc.passes.tasks.plan_memory import plan_general_memory, plan_memory
from mpkc.passes.tasks.schedule import schedule
from mpkc.passes.tasks.tile import tile
from mpkc.passes.tasks.verify import verify, verify_lowered
from mpkc.support.arrays import ceil_div
from mpkc.target import Balance, Launch, Target

log = logging.getLogger("mpkc")

GRAPH_PASSES = (tie_weights, fuse_formulas, fuse_norms, pack_qkv, assign_storage, add_sampling, place_experts)
EXACT_PASSES = (tie_weights, fuse_formulas, pack_qkv, make_exact)
TGRAPH_PASSES = (infer_dependencies, fuse_events, merge_triggers, normalize, linearize)
UNTUNED = Choices()

Dump = Callable[[str, Graph | TGraph], None]


class _Dumps:
    """Counts the operators that each pass leaves, and writes the IR if there is a folder for it."""

    def __init__(self, folder: Path | None) -> None:
        self.folder, self.count = folder, 0
        self.operators: dict[str, int] = {}

    def __call__(self, name: str, ir: Graph | TGraph) -> None:
        if isinstance(ir, Graph) and name != "widen":  # which is not on the way to the first bucket
            self.operators.setdefault(name, len(ir.operators))
        if self.folder:
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / f"{self.count:02}-{name}.txt").write_text(str(ir), encoding="utf-8")
            self.count += 1


@contextmanager
def _rare_collections() -> Iterator[None]:
    """The passes make millions of objects that live on, and Python's default spends a third of their time on those."""
    thresholds = gc.get_threshold()
    gc.set_threshold(1_000_000, 2, 2)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@_rare_collections()
def make_plan(
    graph: Graph,
    target: Target,
    dtype: str,
    max_batch: int,
    dump_folder: Path | None = None,
    *,
    prefill_rows: int = _runtime.PANEL_ROWS,
    launch: Launch = "aot",
    balance: Balance = "hybrid",
    ranks: int = 1,
    choices: Choices = UNTUNED,
    random_weights: bool = False,
) -> Plan:
    dump = _Dumps(dump_folder)
    graph = rewrite(graph, dump, passes_for(graph, dtype, ranks, choices.hand_over))
    if balance == "static":
        graph = balance_statically(graph)
        graph.verify("balance_statically")
    narrow = _powers_of_two(1, max_batch)
    # A plain graph's steps are full but for the last, so only a single row needs a bucket of its own.
    narrow = narrow if graph.is_decoder else sorted({1, narrow[-1]})
    plan = plan_steps(
        graph, target, dtype, narrow, prefill_rows, dump, launch=launch, choices=choices, random_weights=random_weights
    )
    source = graph if graph.is_decoder and ranks == 1 else None
    return replace(plan, source=source, rewrites=tuple(dump.operators.items()))


@_rare_collections()
def plan_steps(
    graph: Graph,
    target: Target,
    dtype: str,
    narrow: Sequence[int],
    prefill_rows: int,
    dump: Dump = lambda *_: None,
    *,
    launch: Launch,
    choices: Choices,
    random_weights: bool,
) -> Plan:
    """From a rewritten Graph, with a bucket for each of the `narrow` row counts."""
    choices = _completed(choices, target, dtype)
    graph = _implement(graph, choices, random_weights, dump)
    polls = graph.is_decoder and narrow[0] == 1 and (choices.hand_over, launch) == ("data", "aot")
    buckets, notes = [], []
    if polls and (first := _polling(graph, target, dump)):
        try:
            verify_lowered(first.tgraph)
            buckets.append(first)
        except InternalError as error:
            notes.append(f"steps of one row keep their counters, because without them {error}")
    forms = [(graph, narrow[len(buckets) :], 0)]
    if graph.is_decoder:
        # The tasks for float32 take any number of rows. They compute logits for each, so their steps are kept small.
        wide, prefill_rows = (graph, _runtime.PANEL_ROWS) if dtype == "fp32" else (widen(graph), prefill_rows)
        wide.verify("widen")
        dump("widen", wide)
        row_counts = _powers_of_two(_runtime.PANEL_ROWS, min(prefill_rows, narrow[-1] * graph.max_context))
        # If attention overwrote the projection's input, it would wait for other heads' tiles, through empty tasks.
        forms.append((wide, row_counts, 2))

    for form, own_counts, rest in forms:
        memory = plan_memory(form, target.workers, rest)
        for rows in own_counts:
            tiled = tile(form, memory, rows, target.workers, whole_events=choices.hand_over == "operator")
            buckets.append(_order(form, memory, tiled, target, launch, dump))
    return Plan(tuple(buckets), target, dtype, choices, notes=tuple(notes))


def _completed(choices: Choices, target: Target, dtype: str) -> Choices:
    if choices.weights == "packed" and dtype != "bf16":
        log.warning("only bf16 can be packed, so the %s weights stay plain", dtype)
    return choices.changed(workers=target.workers, weights=None if dtype == "bf16" else "plain")


def _implement(graph: Graph, choices: Choices, random_weights: bool, dump: Dump) -> Graph:
    graph = apply_choices(graph, choices)
    graph.verify("apply_choices")
    graph = pack_weights(graph, choices.weights, random_weights)
    graph.verify("pack_weights")
    dump("pack_weights", graph)
    return graph


def _polling(graph: Graph, target: Target, dump: Dump) -> Bucket | None:
    """The bucket of one row, if its tasks can poll. It is still to be proved safe."""
    if (form := poll_inputs(graph)) is graph:
        return None
    form.verify("poll_inputs")
    dump("poll_inputs", form)
    memory = plan_memory(form, target.workers)
    bucket = _order(form, memory, tile(form, memory, 1, target.workers), target, "aot", dump)
    tgraph = lower_events(bucket.tgraph)
    dump("rows1-lower_events", tgraph)
    return replace(bucket, tgraph=tgraph, stages=(*bucket.stages, Stage.of("lower_events", tgraph)))


@_rare_collections()
def make_general_plan(
    graphs: Sequence[Graph],
    target: Target,
    dtype: str,
    dump_folder: Path | None = None,
    *,
    launch: Launch = "aot",
    choices: Choices = UNTUNED,
    random_weights: bool = False,
) -> Plan:
    """A general program has a Graph for each set of sizes, and runs one of them in one step."""
    dump = _Dumps(dump_folder)
    buckets, choices = [], _completed(choices, target, dtype)
    for graph in graphs:
        graph = form_waves(_implement(rewrite(graph, dump), choices, random_weights, dump), target.workers)
        graph.verify("form_waves")
        dump("form_waves", graph)
        memory, rows = plan_general_memory(graph), max(operator.output.rows for operator in graph.operators)
        buckets.append(_order(graph, memory, tile(graph, memory, rows, target.workers), target, launch, dump))
    return Plan(tuple(buckets), target, dtype, choices, rewrites=tuple(dump.operators.items()))


def passes_for(
    graph: Graph, dtype: str, ranks: int = 1, hand_over: HandOver = "data"
) -> Sequence[Callable[[Graph], Graph]]:
    if ranks > 1:
        *earlier, last = GRAPH_PASSES
        return *earlier, update_wrapper(partial(shard, ranks=ranks, whole_events=hand_over == "operator"), shard), last
    return EXACT_PASSES if dtype == "fp32" and not graph.is_general else GRAPH_PASSES


def rewrite(
    graph: Graph, dump: Dump = lambda *_: None, passes: Sequence[Callable[[Graph], Graph]] = GRAPH_PASSES
) -> Graph:
    graph.verify("import")
    dump("import", graph)
    for step in passes:
        graph = step(graph)
        graph.verify(step.__name__)
        dump(step.__name__, graph)
    return graph


def _order(graph: Graph, memory: MemoryPlan, tgraph: TGraph, target: Target, launch: Launch, dump: Dump) -> Bucket:
    log.info("ordering the %d tasks for %d rows", len(tgraph.tasks), tgraph.rows)
    stages = [Stage.of("tile", tgraph)]
    for step in TGRAPH_PASSES:
        tgraph = step(tgraph)
        stages.append(Stage.of(step.__name__, tgraph))
        dump(f"rows{tgraph.rows}-{step.__name__}", tgraph)
    tgraph = schedule(mark_jit(tgraph, launch), target.workers)
    dump(f"rows{tgraph.rows}-schedule", tgraph)
    verify(tgraph)
    return Bucket(graph, memory, tgraph, tuple(stages))


def _powers_of_two(first: int, last: int) -> list[int]:
    """From `first` to the one that holds `last`."""
    return [first << shift for shift in range((ceil_div(last, first) - 1).bit_length() + 1)]
