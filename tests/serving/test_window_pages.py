"""A sliding-window layer frees its old pages, and requests that go on from earlier KV still get the right logits."""

import random

import pytest
import torch
from hf_models import Reference, make_model
from models import TOLERANCE, random_tokens, worst_error

import mpkc
from mpkc import Request
from mpkc.artifact.summary import summarise

PAGE = 64
OPTIONS = {"dtype": "fp16", "max_context": 2048, "max_batch": 2, "prefill_rows": 128, "workers": 2}
FULL_WINDOW = {"sliding_window": PAGE, "max_position_embeddings": 2048}


@pytest.fixture(scope="module")
def reference():
    return Reference(make_model("gemma2", attn_logit_softcapping=None, final_logit_softcapping=None, **FULL_WINDOW))


@pytest.fixture(scope="module")
def source(reference, tmp_path_factory):
    reference.model.save_pretrained(folder := tmp_path_factory.mktemp("windowed"))
    return folder


@pytest.fixture(scope="module")
def folder(source, compile_model, tmp_path_factory):
    return compile_model(source, tmp_path_factory.mktemp("compiled"), **OPTIONS)


def submit(ours, prompt, count=2):
    return ours.submit(Request(prompt, count, logprobs=5, ignore_eos=True))


def assert_right(reference, prompt, generation):
    generation.result()
    rows = torch.tensor(reference.logits([prompt + generation.tokens])[0, len(prompt) - 1 :]).log_softmax(-1).numpy()
    for logprob, row in zip(generation.logprobs, rows, strict=False):
        assert list(logprob.top.values()) == pytest.approx(row[list(logprob.top)], abs=0.02)


def hit_for(reference, ours, prompt):
    assert_right(reference, prompt, generation := submit(ours, prompt))
    return generation.cached_tokens


def test_a_window_layer_takes_a_fraction_of_the_memory(folder):
    summary = summarise(folder / "graph.bin")
    assert (summary["window_positions"], summary["window_bytes_a_position"]) == (PAGE, summary["kv_bytes_a_position"])
    small, large = (mpkc.load(folder, kv_positions=positions).device_bytes for positions in (2048, 2 * 2048))
    assert large - small == 2048 * summary["kv_bytes_a_position"] * 9 // 8


def test_a_context_of_more_pages_than_the_window_pool_has(reference, folder):
    ours, tokens = mpkc.load(folder, fill="nan", kv_positions=2048, jitter_seed=1), random_tokens(1, 1000)
    assert worst_error(ours.run({"input_ids": tokens})["logits"], reference.logits(tokens)) < TOLERANCE["fp16"]


def test_a_prefix_is_hit_where_its_window_is_whole(reference, folder):
    ours, start = mpkc.load(folder, fill="nan", kv_positions=2048), random_tokens(9 * PAGE)
    prompts = [start + random_tokens(5 * PAGE + 3) for _ in range(3)]
    hits = [hit_for(reference, ours, prompt) for prompt in (*prompts, prompts[-1])]
    assert hits[0] == 0 and hits[1] < 9 * PAGE and hits[2:] == [9 * PAGE, 14 * PAGE]


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_a_rollback_computes_again_what_has_left_the_window(prefix_cache, reference, folder):
    ours = mpkc.load(folder, fill="nan", kv_positions=2048, prefix_cache=prefix_cache)
    sequence, replayed = ours.sequence(), []
    sequence.append(random_tokens(14 * PAGE + 5))
    for count in (0, 4, 30, 5 * PAGE, 0):
        sequence.rollback(count)
        before, got = ours.statistics()["rows"], sequence.logits(random_tokens(3))
        assert worst_error(got, reference.logits([sequence.tokens])[0, -3:]) < TOLERANCE["fp16"]
        replayed.append(ours.statistics()["rows"] - before - 3)
    assert replayed[1:3] == [0, 0] and replayed[3] > PAGE and replayed[4] == 0


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma2", {"tp": 2}),
        ("gemma2", {"dtype": "fp32"}),
        ("mistral", {}),
        ("llama4_text", {"launch": "hybrid"}),
        ("mimo_v2_flash", {}),
    ],
)
@pytest.mark.thorough(every=5)
def test_requests_that_share_prefixes_and_preempt_each_other(family, options, compile_model, tmp_path):
    fields = {"attention_chunk_size": 100, "moe_layers": []} if family == "llama4_text" else {"sliding_window": 60}
    reference = Reference(make_model(family, max_position_embeddings=2048, **fields))
    reference.model.save_pretrained(tmp_path)
    folder = compile_model(tmp_path, tmp_path / "out", **OPTIONS | {"max_context": 896} | options)
    assert summarise(folder / "graph.bin")["window_positions"]
    choose, starts = random.Random(0), random_tokens(2, 400)
    prompts = [*random_tokens(2, 383)] + [choose.choice(starts) + random_tokens(choose.randrange(90)) for _ in range(4)]
    with mpkc.load(folder, fill="nan", kv_positions=896, jitter_seed=1) as ours:
        # Unlike `submit`, this doesn't launch the kernel, so all requests are waiting at its first step.
        generations = [
            mpkc.Generation(ours, Request(prompt, 70 if number < 2 else 3, logprobs=5, ignore_eos=True))
            for number, prompt in enumerate(prompts)
        ]
        for prompt, generation in zip(prompts, generations, strict=True):
            assert_right(reference, prompt, generation)
        assert ours.statistics()["preemptions"] and any(generation.cached_tokens for generation in generations)
