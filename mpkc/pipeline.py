"""The passes, as one table for each kind of program, and the loops that run them."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from mpkc import _runtime
from mpkc.errors import InternalError
from mpkc.ir.choices import TILE_TOKENS, Choices
from mpkc.ir.drafting import DRAFTER_MODEL, Drafter, Role
from mpkc.ir.graph import Graph
from mpkc.ir.plan import Bucket, Kernels, Plan, Stage, Step, StepConfig
from mpkc.ir.rewrite import with_activations_of, without_names
from mpkc.ir.tgraph import TGraph
from mpkc.ops.linear import Linear
from mpkc.passes.drafter_steps import TABLE_ROWS, draft_rows, follow_rows, move_graph, step_microseconds
from mpkc.passes.graph.absorb_latents import absorb_latents
from mpkc.passes.graph.add_sampling import add_sampling
from mpkc.passes.graph.apply_choices import apply_choices
from mpkc.passes.graph.assign_storage import assign_storage
from mpkc.passes.graph.balance_statically import balance_statically
from mpkc.passes.graph.choose_matmuls import MatmulChooser
from mpkc.passes.graph.form_waves import form_waves
from mpkc.passes.graph.fuse_formulas import fuse_formulas
from mpkc.passes.graph.fuse_norms import fuse_norms
from mpkc.passes.graph.keep_quantised import keep_quantised
from mpkc.passes.graph.make_exact import make_exact
from mpkc.passes.graph.pack_qkv import pack_qkv
from mpkc.passes.graph.pack_weights import pack_weights
from mpkc.passes.graph.place_experts import place_experts
from mpkc.passes.graph.select_kernels import select_kernels
from mpkc.passes.graph.shard import shard
from mpkc.passes.graph.share_lookups import share_lookups
from mpkc.passes.graph.share_workers import share_workers
from mpkc.passes.graph.tie_weights import tie_weights
from mpkc.passes.graph.tile_large_linears import tile_large_linears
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
from mpkc.support.collector import rare_collections
from mpkc.target import EMULATOR_WORKERS, Balance, Launch, Target

log = logging.getLogger("mpkc")

UNTUNED = Choices()
# If prefill attention overwrote the projection's input, it would wait for other heads' tiles, through empty tasks.
PREFILL_REUSE_DELAY = 2
# Each decode bucket has code for each distinct linear, and nvcc's time grows faster than the code. So a model with more
# than this many has only every second of those buckets.
MANY_LINEARS = 8


@dataclass(frozen=True)
class Options:
    target: Target = Target("host", EMULATOR_WORKERS)  # noqa: RUF009 (it is frozen)
    launch: Launch = "aot"
    balance: Balance = "hybrid"
    ranks: int = 1
    choices: Choices = UNTUNED
    random_weights: bool = False
    earlier_graphs: tuple[Graph, ...] = ()  # A drafter's graph may share weights with these.

    @property
    def whole_events(self) -> bool:
        return self.choices.hand_over == "operator"

    @property
    def chooser(self) -> MatmulChooser:
        return MatmulChooser(self.target, self.choices, self.launch)


class Pass(NamedTuple):
    """A rewrite of the Graph, the arguments that it takes from the options, and the options under which it runs."""

    rewrite: Callable[..., Graph]
    arguments: Callable[[Options], tuple[object, ...]] = lambda _: ()
    when: Callable[[Options], bool] = lambda _: True


Table = tuple[Pass, ...]

# This table serves decoders and graphs of rows in 16 bits.
GRAPH_PASSES: Table = (
    Pass(tie_weights),
    Pass(share_lookups),
    Pass(fuse_formulas),
    Pass(fuse_norms),
    Pass(absorb_latents),
    Pass(pack_qkv),
    Pass(assign_storage),
    Pass(add_sampling),
    Pass(shard, lambda options: (options.ranks, options.whole_events), when=lambda options: options.ranks > 1),
    Pass(keep_quantised),
    Pass(place_experts),
    Pass(balance_statically, when=lambda options: options.balance == "static"),
)
# In float32 they run on generic tasks.
EXACT_PASSES: Table = (
    Pass(tie_weights),
    Pass(fuse_formulas),
    Pass(absorb_latents),
    Pass(pack_qkv),
    Pass(make_exact),
    Pass(keep_quantised),
)
# These follow either table. `mpkc tune` runs them again, on the stored result of the earlier passes.
TUNED_PASSES: Table = (
    Pass(apply_choices, lambda options: (options.choices,)),
    Pass(share_workers, lambda options: (options.target.workers,), when=lambda options: options.ranks == 1),
    Pass(
        pack_weights,
        lambda options: (
            options.choices.weights,
            options.target.design,
            options.random_weights,
            options.earlier_graphs,
        ),
    ),
)
GENERAL_PASSES: Table = (
    Pass(tie_weights),
    Pass(fuse_formulas),
    Pass(fuse_norms),
    Pass(assign_storage),
    Pass(keep_quantised),
    *TUNED_PASSES,
    Pass(tile_large_linears, lambda options: (options.chooser,)),
    Pass(form_waves, lambda options: (options.target.workers,)),
)
# These run on each bucket, after `select_kernels`, memory planning and `tile`, and before `schedule` and `verify`.
TGRAPH_PASSES = (infer_dependencies, fuse_events, merge_triggers, normalize, linearize)

Dump = Callable[[str, Graph | TGraph], None]


class _Dumps:
    """Counts the operators that each pass leaves, and writes the IR if there is a folder for it."""

    def __init__(self, folder: Path | None) -> None:
        self.folder, self.count = folder, 0
        self.operators: dict[str, int] = {}

    def __call__(self, name: str, ir: Graph | TGraph) -> None:
        if isinstance(ir, Graph):  # Of a pass that runs for each bucket, the first bucket's count is kept.
            self.operators.setdefault(name.rpartition("-")[2], len(ir.operators))
        if self.folder:
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / f"{self.count:02}-{name}.txt").write_text(str(ir), encoding="utf-8")
            self.count += 1


def passes_for(graph: Graph) -> Table:
    """Gives the passes that don't depend on the tuning."""
    if graph.is_general:
        return GENERAL_PASSES[: GENERAL_PASSES.index(TUNED_PASSES[0])]
    return EXACT_PASSES if graph.dtype == "fp32" else GRAPH_PASSES


def tuned_passes_for(graph: Graph) -> Table:
    """Gives the passes that follow those of `passes_for`."""
    return GENERAL_PASSES[len(passes_for(graph)) :] if graph.is_general else TUNED_PASSES


def rewrite(
    graph: Graph, dump: Dump = lambda *_: None, passes: Table | None = None, options: Options | None = None
) -> Graph:
    """Runs a table on an imported Graph."""
    graph.verify("import")
    dump("import", graph)
    return _run(passes_for(graph) if passes is None else passes, graph, options or Options(), dump)


def _run(passes: Table, graph: Graph, options: Options, dump: Dump) -> Graph:
    for function, arguments, when in passes:
        if when(options):
            graph = function(graph, *arguments(options))
            graph.verify(function.__name__)
            dump(function.__name__, graph)
    return graph


@rare_collections()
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
    drafter: Drafter | None = None,
    on_kernels: Callable[[Kernels], None] = lambda _: None,
) -> Plan:
    """Plans a decoder or a graph of rows. `on_kernels` learns which kernels it needs before most tasks are ordered."""
    dump = _Dumps(dump_folder)
    options = Options(target, launch, balance, ranks, choices, random_weights)
    graph = rewrite(graph, dump, EXACT_PASSES if dtype == "fp32" else GRAPH_PASSES, options)
    max_batch = _powers_of_two(1, max_batch)[-1]
    # Even a single request's drafts need the buckets of a batch.
    configs = bucket_configs(graph, dtype, max(max_batch, _runtime.MAX_ROWS if drafter else 1), prefill_rows, choices)
    plan = plan_steps(graph, dtype, configs, max_batch, options, dump, on_kernels, drafter)
    source = graph if graph.is_decoder and ranks == 1 and not drafter else None
    return replace(plan, source=source, rewrites=tuple(dump.operators.items()))


@rare_collections()
def plan_steps(
    graph: Graph,
    dtype: str,
    configs: Sequence[StepConfig],
    max_batch: int,
    options: Options,
    dump: Dump = lambda *_: None,
    on_kernels: Callable[[Kernels], None] = lambda _: None,
    drafter: Drafter | None = None,
) -> Plan:
    """Plans a rewritten Graph, with a bucket for each of `configs`, and then those of its drafter."""
    options = _completed(options, dtype)
    parts = [(_run(TUNED_PASSES, graph, options, dump), configs)]
    drafting = None
    if drafter:
        parts += _drafter_parts(drafter, parts[0][0], configs[-1].rows, options, dump)
        times = [step_microseconds(part, one.rows, options.target.design) for part, some in parts for one in some]
        drafting = replace(drafter.drafting, costs=tuple(round(time / times[0], 4) for time in times))
    notes: list[str] = []
    entries = [entry for part in parts for entry in _polling_bucket_and_steps(*part, options, dump, notes)]
    if options.launch == "aot":  # Otherwise the source depends on which tasks are left to the schedulers.
        steps = tuple(entry.step if isinstance(entry, Bucket) else entry for entry in entries)
        on_kernels(Kernels(steps, options.target, dtype, options.choices, max_batch, has_jit=False, drafting=drafting))
    buckets = (
        entry if isinstance(entry, Bucket) else _lowered(_order(entry, options, dump), dump) for entry in entries
    )
    return Plan(
        tuple(buckets), options.target, dtype, options.choices, max_batch, notes=tuple(notes), drafting=drafting
    )


def _polling_bucket_and_steps(
    graph: Graph, configs: Sequence[StepConfig], options: Options, dump: Dump, notes: list[str]
) -> list[Bucket | Step]:
    """Only ordering the tasks of a step of one token shows whether they can poll."""
    buckets: list[Bucket] = []
    if graph.is_decoder and configs[0].rows == 1 and (options.choices.hand_over, options.launch) == ("data", "aot"):
        (polling,) = _select(graph, [replace(configs[0], sync="polling")], options, dump)
        if polling.memory.polled:
            bucket = _order(polling, options, dump)
            try:
                buckets.append(_lowered(bucket, dump))
            except InternalError as error:
                whose = "" if configs[0].role == "target" else "the drafter's "
                notes.append(f"{whose}steps of one row keep their counters, because without them {error}")
    return [*buckets, *_select(graph, configs[len(buckets) :], options, dump)]


def _drafter_parts(
    drafter: Drafter, target: Graph, max_rows: int, options: Options, dump: Dump
) -> list[tuple[Graph, Sequence[StepConfig]]]:
    """Returns the graph and the buckets of each further role. Every rank has the whole drafter."""

    def rewritten(role: Role, graph: Graph, *earlier: Graph) -> Graph:
        own_options = replace(options, ranks=1, earlier_graphs=earlier)
        graph = rewrite(graph, lambda name, ir: dump(f"{role}_{name}", ir), GRAPH_PASSES + TUNED_PASSES, own_options)
        return with_activations_of(graph, DRAFTER_MODEL)  # The passes have added some.

    def config(role: Role, rows: int) -> StepConfig:
        return replace(
            StepConfig(rows) if rows <= options.choices.max_decode_rows else _prefill_config(rows), role=role
        )

    parts: list[tuple[Graph, Sequence[StepConfig]]] = []
    if drafter.follow and drafter.draft:
        draft = rewritten("draft", drafter.draft, target)
        follow = rewritten("follow", drafter.follow, target, draft)
        parts.append((follow, [config("follow", rows) for rows in follow_rows(drafter.drafting, max_rows)]))
        sizes = [
            rows for rows in draft_rows(drafter.drafting) if not options.choices.max_decode_rows < rows < TILE_TOKENS[0]
        ]
        parts.append((draft, [config("draft", rows) for rows in sizes]))
    if drafter.drafting.is_tree:
        parts.append((move_graph(target), [StepConfig(TABLE_ROWS, role="move")]))
    return parts


@rare_collections()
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
    options = _completed(Options(target, launch, choices=choices, random_weights=random_weights), dtype)
    buckets = []
    for graph in graphs:
        graph = rewrite(graph, dump, GENERAL_PASSES, options)
        config = StepConfig(max(operator.output.rows for operator in graph.operators))
        buckets.append(_order(Step(config, graph, plan_general_memory(graph)), options, dump))
    return Plan(tuple(buckets), target, dtype, options.choices, rewrites=tuple(dump.operators.items()))


def _completed(options: Options, dtype: str) -> Options:
    if options.choices.weights == "packed" and dtype != "bf16":
        log.warning("only bf16 can be packed, so the %s weights stay plain", dtype)
    weights = None if dtype == "bf16" else "plain"
    return replace(options, choices=options.choices.changed(workers=options.target.workers, weights=weights))


def bucket_configs(graph: Graph, dtype: str, max_batch: int, prefill_rows: int, choices: Choices) -> list[StepConfig]:
    """Gives a bucket for each power of two of tokens, so that no step runs in one of over twice its size.

    Only below the smallest prefill tile, where a step's time hardly depends on its size, may there be gaps.
    """
    max_decode_rows = max_batch if dtype == "fp32" else min(max_batch, choices.max_decode_rows)
    if not graph.is_decoder:
        # The steps of a graph of rows are full but for the last, so only a single row needs a bucket of its own.
        last = StepConfig(max_batch) if max_batch == max_decode_rows else _prefill_config(max_batch)
        return list(dict.fromkeys([StepConfig(1), last]))
    configs = [StepConfig(rows) for rows in _powers_of_two(1, max_decode_rows)]
    if dtype == "fp32":
        # Generic tasks take any number of tokens. They compute logits for each, so their steps are kept small.
        return [*configs, StepConfig(_runtime.PANEL_ROWS, reuse_delay=PREFILL_REUSE_DELAY)]
    if len({without_names(linear)[0] for linear in graph.operators if isinstance(linear, Linear)}) > MANY_LINEARS:
        configs = [*configs[:-1:2], configs[-1]]
    max_rows = max(min(prefill_rows, max_batch * (1 if graph.is_one_token else graph.max_context)), _runtime.PANEL_ROWS)
    return configs + [
        _prefill_config(rows) for rows in _powers_of_two(max(2 * max_decode_rows, TILE_TOKENS[0]), max_rows)
    ]


def _prefill_config(rows: int) -> StepConfig:
    return StepConfig(rows, "prefill", reuse_delay=PREFILL_REUSE_DELAY)


def _select(graph: Graph, configs: Sequence[StepConfig], options: Options, dump: Dump) -> list[Step]:
    """Decode buckets that differ only in their size share a Graph and its buffers."""

    def sharing_key(config: StepConfig) -> StepConfig:
        return replace(config, rows=0) if config.kernels == "decode" else config

    steps = []
    for _, group in groupby(configs, sharing_key):
        first, *_ = sharers = list(group)
        selected = select_kernels(graph, first, options.chooser)
        selected.verify("select_kernels")
        dump(f"rows{first.rows}-select_kernels", selected)
        memory = plan_memory(selected, sharers[-1].rows, options.target.workers, first.reuse_delay)
        steps += [Step(config, selected, memory) for config in sharers]
    return steps


def _order(step: Step, options: Options, dump: Dump) -> Bucket:
    rows, workers = step.config.rows, options.target.workers
    tgraph = tile(step.graph, step.memory, rows, workers, options.whole_events)
    log.info("ordering the %d tasks for %d rows", len(tgraph.tasks), rows)
    stages = [Stage.of("tile", tgraph)]
    for function in TGRAPH_PASSES:
        tgraph = function(tgraph)
        stages.append(Stage.of(function.__name__, tgraph))
        dump(f"rows{rows}-{function.__name__}", tgraph)
    tgraph = schedule(mark_jit(tgraph, options.launch), workers)
    dump(f"rows{rows}-schedule", tgraph)
    verify(tgraph)
    return Bucket(step.config, step.graph, step.memory, tgraph, tuple(stages))


def _lowered(bucket: Bucket, dump: Dump) -> Bucket:
    if (tgraph := lower_events(bucket.tgraph)) is bucket.tgraph:
        return bucket
    dump(f"rows{tgraph.rows}-lower_events", tgraph)
    verify_lowered(tgraph)
    return replace(bucket, tgraph=tgraph, stages=(*bucket.stages, Stage.of("lower_events", tgraph)))


def _powers_of_two(first: int, last: int) -> list[int]:
    """Gives the powers from `first` up to the one that holds `last`."""
    return [first << shift for shift in range((ceil_div(last, first) - 1).bit_length() + 1)]
