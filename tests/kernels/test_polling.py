"""Steps of one row, whose tasks poll their data in place of counters."""

from dataclasses import replace

import numpy as np
import pytest
from hf_models import FAMILIES, Reference, make_model
from models import TOLERANCE, Decoder, imported, is_greedy, random_tokens, save_pt2, worst_error
from sparse_models import SparseDecoder

import mpkc
from mpkc import Request, pipeline
from mpkc.artifact.summary import summarise
from mpkc.errors import InternalError, NotFiniteError
from mpkc.frontend import import_model
from mpkc.ir.tgraph import Event
from mpkc.passes.tasks.verify import verify_lowered
from mpkc.target import Target


def one_row(graph, workers=5, **options):
    return pipeline.make_plan(graph, Target("host", workers), "bf16", 1, **options).buckets[0]


@pytest.fixture(scope="module")
def graph(decoder_file):
    return imported(decoder_file, 8)


@pytest.mark.parametrize("workers", [1, 2, 5, 40])
def test_a_dense_decoder_keeps_only_the_events_around_sampling(workers, graph):
    assert len(one_row(graph, workers).tgraph.events) == 2


@pytest.mark.parametrize(
    ("model", "ranks", "pollers"),
    [
        (lambda: Decoder(layer_norm=True), 1, "-a---" * 2 + "l"),
        (Decoder, 2, "-al-l" * 2 + "-"),
        (SparseDecoder, 1, "lallll" + "lall" + "l"),
    ],
    ids=["LayerNorm", "ranks", "experts"],
)
def test_counters_stay_where_a_task_cannot_poll(model, ranks, pollers, tmp_path):
    # Polls beside all-reduces are proved safe through the queues, so each worker must have a part in each operator.
    bucket = one_row(imported(save_pt2(model(), tmp_path), 8), workers=2 if ranks > 1 else 5, ranks=ranks)
    able = [op for op in bucket.graph.operators if op.kind in ("linear", "attention")]
    assert "".join(op.kind[0] if op.polls else "-" for op in able) == pollers


def test_the_verifier_knows_that_a_poll_orders_only_its_data(graph):
    tgraph = one_row(graph, 40).tgraph
    tasks, (last, end) = tgraph.tasks, tgraph.events
    head = {task for task in last.producers if tasks[task].operator == tasks[max(last.producers)].operator}
    with pytest.raises(InternalError, match="may run before"):
        verify_lowered(replace(tgraph, events=(Event.between(head, last.consumers), end)))
    with pytest.raises(InternalError, match="may run before"):
        verify_lowered(
            replace(tgraph, tasks=tuple(t._replace(polls=frozenset()) if t.operator == 2 else t for t in tasks))
        )

    def sharing(task):
        return task._replace(
            accesses=tuple(access._replace(buffer=0) if access.buffer == 3 else access for access in task.accesses)
        )

    with pytest.raises(InternalError, match="not written once"):
        verify_lowered(replace(tgraph, tasks=tuple(map(sharing, tasks))))


def test_a_plan_that_is_not_proved_keeps_its_counters(graph, monkeypatch):
    monkeypatch.setattr(
        "mpkc.passes.tasks.lower_events._without_polled_events",
        lambda tgraph: replace(tgraph, events=tgraph.events[-1:]),
    )
    bucket = one_row(graph)
    assert len(bucket.tgraph.events) > 10
    assert not bucket.memory.polled


def test_polls_and_counters_give_the_same_bits(decoder_file, decoder_folder, compile_model, tmp_path):
    counted = compile_model(decoder_file, tmp_path, max_context=80, max_batch=1, dtype="fp16", hand_over="operator")
    assert [bool(summarise(path / "graph.bin")["polled_buffers"]) for path in (decoder_folder, counted)] == [
        True,
        False,
    ]
    inputs = {"input_ids": random_tokens(1, 30)}
    want = mpkc.load(counted, step_rows=1, run_ahead=False).run(inputs)["logits"]
    for seed in range(3):
        got = mpkc.load(decoder_folder, step_rows=1, jitter_seed=seed, fill="zero").run(inputs)["logits"]
        assert np.array_equal(got, want)


def test_steps_of_one_row_alternate_with_others_in_one_launch(decoder, decoder_folder):
    ours, prompts = mpkc.load(decoder_folder, jitter_seed=1), [random_tokens(n) for n in (1, 9, 1)]
    first, *others = (
        ours.submit(Request(prompt, count, ignore_eos=True)) for prompt, count in zip(prompts, (20, 2, 6), strict=True)
    )
    assert all(map(is_greedy, [decoder] * 3, prompts, [generation.result() for generation in (first, *others)]))


@pytest.mark.parametrize("name", ["embedding.weight", "layers.0.k.weight", "layers.0.v.weight", "layers.1.down.weight"])
def test_the_reserved_nan_in_a_weight_ends_in_an_error(name, decoder, decoder_folder):
    values = decoder.state_dict()[name].numpy().astype(np.float16)
    values.view(np.uint16)[5, 3] = 0xFFFF
    ours = mpkc.load(decoder_folder, weights={name: values}, deadline=1)
    with pytest.raises(NotFiniteError):
        ours.generate([[5]], 2)


SHARED_EXPERT = {"num_experts": 6, "num_experts_per_tok": 2, "shared_expert_intermediate_size": 20}
SCALED_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2}


@pytest.mark.parametrize(
    ("family", "fields", "poisoned"),
    [
        ("qwen3_5_moe_text", FAMILIES["qwen3_5_text"] | SHARED_EXPERT, "model.layers.0.linear_attn.dt_bias"),
        ("gemma4_text", SCALED_EXPERTS, "model.layers.0.router.scale"),
    ],
    ids=["scans", "norms"],
)
@pytest.mark.thorough(every=2)
def test_generic_tasks_and_experts_poll_too(family, fields, poisoned, compile_model, tmp_path):
    """The gate of the shared expert is narrower than a load, and an expert's K is longer than a chunk."""
    model = make_model(family, moe_intermediate_size=1048, **fields)
    for name, weight in model.named_parameters():
        if family != "gemma4_text" and name.endswith("norm.weight") and "linear_attn" not in name:
            weight.sub_(1)  # These norms add one to their weights.
        if family == "gemma4_text" and name.endswith("q_norm.weight"):
            weight.mul_(0.2)  # Its attention has no scale.
    model.save_pretrained(tmp_path)
    assert len(one_row(import_model(str(tmp_path), 8, {}, {}, False).graph, 40).tgraph.events) == 2

    folder = compile_model(tmp_path, tmp_path / "out", max_context=16, max_batch=1, dtype="fp16", workers=4)
    inputs = {"input_ids": random_tokens(1, 6)}
    first, *others = (mpkc.load(folder, step_rows=1, jitter_seed=seed).run(inputs)["logits"] for seed in range(3))
    assert worst_error(first, Reference(model).logits(inputs["input_ids"])) < TOLERANCE["fp16"]
    assert all(np.array_equal(first, other) for other in others)

    # In float32 too, a NaN with all bits set must not look unwritten.
    values = np.full(model.state_dict()[poisoned].shape, -1, np.int32).view(np.float32)
    with pytest.raises(NotFiniteError):
        mpkc.load(folder, weights={poisoned: values}, deadline=1).generate([[5]], 2)
