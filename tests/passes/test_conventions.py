"""The verifiers see state and layouts, and the values of two models stay apart."""

from dataclasses import replace

import pytest
from models import imported

from mpkc.codegen.blob import encode_sections
from mpkc.codegen.source import Variants
from mpkc.codegen.weights import write_weights
from mpkc.errors import InternalError
from mpkc.ir.rewrite import map_values
from mpkc.ir.values import Activation, Cache
from mpkc.ir.weight_files import read_weights
from mpkc.ops.attention import Attention, all_kv
from mpkc.ops.prefill_attention import PrefillAttention
from mpkc.ops.prefill_rows import PrefillNorm
from mpkc.passes.graph import select_kernels
from mpkc.pipeline import make_plan
from mpkc.target import Target


@pytest.fixture(scope="module")
def graph(decoder_file):
    return imported(decoder_file, 8)


def plan_of(graph):
    return make_plan(graph, Target("host", 4), "bf16", 2)


def test_prefill_attention_waits_for_the_append_through_the_cache_alone(graph, monkeypatch):
    monkeypatch.setattr(PrefillAttention, "regions_read", lambda self, tile: [])
    bucket = plan_of(graph).buckets[-1]
    tgraph, kinds = bucket.tgraph, [operator.kind for operator in bucket.graph.operators]
    attention = kinds.index("prefill_attention")
    appends = {index for index, task in enumerate(tgraph.tasks) if task.operator == attention - 1}
    awaited = {
        producer
        for task, conflicts in zip(tgraph.tasks, tgraph.conflicts(), strict=True)
        for producer in appends
        if task.operator == attention and conflicts >> producer & 1
    }
    assert bucket.graph.operators[attention - 1].appends
    assert awaited == appends


@pytest.mark.parametrize("module", ["attention", "prefill_attention"])
def test_a_loader_that_reads_this_steps_keys_must_wait(module, graph, monkeypatch):
    regions = {kv_head: all_kv(kv_head) for kv_head in range(2)}
    monkeypatch.setattr(f"mpkc.ops.{module}.cached_kv", regions.get)
    with pytest.raises(InternalError, match="a loader reads, without waiting"):
        plan_of(graph)


def test_an_operator_must_declare_how_it_uses_its_cache(graph, monkeypatch):
    monkeypatch.setattr(Attention, "state_accesses", lambda self, tile: [])
    with pytest.raises(InternalError, match="doesn't declare its accesses"):
        plan_of(graph)


def test_a_row_major_kernel_is_refused_in_a_prefill_step(graph, monkeypatch):
    monkeypatch.setattr(select_kernels, "ROW_FORMS", {})
    with pytest.raises(InternalError, match=r"embed .* another layout"):
        plan_of(graph)
    monkeypatch.undo()
    prefill = plan_of(graph).buckets[-1].graph
    assert {operator.output.layout for operator in prefill.operators if isinstance(operator, PrefillNorm)} == {"panels"}


def test_two_models_with_equal_names_share_no_weight_and_no_cache(graph, tmp_path):
    def of_draft(value):
        if isinstance(value, Activation):
            return replace(value, model="draft")
        pieces = (replace(piece, weight=replace(piece.weight, model="draft")) for piece in value.pieces)
        return replace(value, pieces=tuple(pieces))

    def counts(*plans):
        plan = replace(plans[0], buckets=tuple(plan.buckets[1] for plan in plans))
        graphs = [bucket.graph for bucket in plan.buckets]
        placements = write_weights(tmp_path / "weights.safetensors", graphs, "bf16", random=False)
        sections = encode_sections(plan, Variants(plan.kernels), placements, ())
        operands = {value for graph in graphs for operator in graph.operators for value in operator.operands()}
        caches = sum(isinstance(value, Cache) for value in operands)
        return [caches, len(sections["weights"]), len(read_weights(tmp_path / "weights.safetensors"))]

    target = plan_of(graph)
    operators = (map_values(operator, of_draft) for operator in target.buckets[1].graph.operators)
    bucket = target.buckets[1]
    buffers = {of_draft(value): buffer for value, buffer in bucket.memory.buffers.items()}
    bucket = replace(
        bucket, graph=bucket.graph.with_operators(operators), memory=replace(bucket.memory, buffers=buffers)
    )
    assert counts(target, replace(target, buckets=(bucket, bucket))) == [2 * count for count in counts(target)]
