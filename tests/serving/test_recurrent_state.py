"""A request's recurrent state is right however it got there: by any steps, in any slot, and from any saved state."""

import random
import threading

import pytest
import torch
from hf_models import Reference, make_model
from models import TOLERANCE, random_tokens, save_pt2, serve_all, worst_error
from recurrent_models import Lstm
from text_models import chat_tokenizer, save_tokenizer

import mpkc
from mpkc import Request
from mpkc.runtime.text.grammar import Matcher

PAGE = 64
OPTIONS = {"dtype": "fp16", "max_context": 4200, "max_batch": 2, "prefill_rows": 128, "workers": 2}


@pytest.fixture(scope="module")
def hybrid():
    """Its state decays slowly, so that a wrong one still shows many tokens later."""
    sizes = {"vocab_size": chat_tokenizer().get_vocab_size(), "max_position_embeddings": 8192, "eos_token_id": 2}
    model = make_model("qwen3_5_text", linear_value_head_dim=32, **sizes)
    for name, weight in model.named_parameters():
        if name.endswith("norm.weight") and "linear_attn" not in name:
            weight.sub_(1)  # These norms add one to their weights.
    layer = model.model.layers[0].linear_attn
    layer.A_log.fill_(-6)
    layer.in_proj_b.weight.mul_(0.1)
    return Reference(model)


@pytest.fixture(scope="module")
def source(hybrid, tmp_path_factory):
    hybrid.model.save_pretrained(folder := tmp_path_factory.mktemp("hybrid"))
    return save_tokenizer(folder, chat_tokenizer())


@pytest.fixture(scope="module")
def folder(source, compile_model, tmp_path_factory):
    return compile_model(source, tmp_path_factory.mktemp("compiled"), **OPTIONS)


def submit(ours, prompt, count=2, **fields):
    return ours.submit(Request(prompt, count, logprobs=5, ignore_eos=True, **fields))


def assert_right(reference, prompt, generation, tolerance=0.03):
    generation.result()
    rows = torch.tensor(reference.logits([prompt + generation.tokens])[0, len(prompt) - 1 :]).log_softmax(-1).numpy()
    for logprob, row in zip(generation.logprobs, rows, strict=False):
        assert list(logprob.top.values()) == pytest.approx(row[list(logprob.top)], abs=tolerance)


def hit_for(reference, ours, prompt, count=2):
    assert_right(reference, prompt, generation := submit(ours, prompt, count))
    return generation.cached_tokens


def test_the_reference_would_show_a_state_of_other_tokens(hybrid):
    first, second, rest = random_tokens(3, 40)
    scan = hybrid.model.model.layers[0].linear_attn
    outputs = [
        scan(hybrid.model.model.embed_tokens(torch.tensor([start + rest])) * 6)[0, -1] for start in (first, second)
    ]
    assert worst_error(*outputs) > 10 * TOLERANCE["fp16"]


@pytest.mark.parametrize(("step_rows", "shape"), [(1, (2, 9)), (2, (1, 9)), (13, (3, 30)), (None, (3, 150))])
def test_logits_do_not_depend_on_the_steps_or_on_a_slots_last_user(step_rows, shape, hybrid, folder):
    ours, tokens = mpkc.load(folder, step_rows=step_rows, fill="nan", jitter_seed=1), random_tokens(*shape)
    assert worst_error(ours.run({"input_ids": tokens})["logits"], hybrid.logits(tokens)) < TOLERANCE["fp16"]


@pytest.mark.parametrize(("length", "hit"), [(64, 0), (65, 64), (128, 64), (200, 192)])
def test_a_repeated_prompt_starts_from_a_saved_state(length, hit, hybrid, folder):
    ours, prompt = mpkc.load(folder, fill="nan"), random_tokens(length)
    assert [hit_for(hybrid, ours, prompt) for _ in range(3)] == [0, hit, hit]
    assert ours.statistics()["rows"] == 3 * (length + 1) - 2 * hit


def test_a_state_is_saved_where_two_prompts_part(hybrid, folder):
    ours, start = mpkc.load(folder, fill="nan"), random_tokens(70)
    assert [hit_for(hybrid, ours, start + random_tokens(130)) for _ in range(3)] == [0, 0, PAGE]


def test_the_next_turn_finds_the_state_of_the_answer(hybrid, folder):
    ours, prompt = mpkc.load(folder, fill="nan"), random_tokens(124)
    answer = submit(ours, prompt, 8).result()
    assert hit_for(hybrid, ours, prompt + answer + [1]) == 2 * PAGE


def test_pages_whose_state_was_replaced_are_no_hit(hybrid, folder):
    ours, prompts = mpkc.load(folder, fill="nan"), random_tokens(15, 65)
    ours.generate(prompts, 1)
    assert [hit_for(hybrid, ours, prompts[place]) for place in (-1, 0, 0)] == [PAGE, 0, PAGE]


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_a_rollback_replays_from_the_last_saved_state(prefix_cache, hybrid, folder):
    ours = mpkc.load(folder, fill="nan", prefix_cache=prefix_cache)
    sequence, replayed = ours.sequence(), []
    sequence.append(random_tokens(70))
    for count in (0, 3, 4, 20, 0):
        sequence.rollback(count)
        before, got = ours.statistics()["rows"], sequence.logits(random_tokens(3))
        assert worst_error(got, hybrid.logits([sequence.tokens])[0, -3:]) < TOLERANCE["fp16"]
        replayed.append(ours.statistics()["rows"] - before - 3)
    assert replayed == [0, 0, 69 - PAGE, 52, 0]


def test_a_preempted_request_resumes_from_a_saved_state(hybrid, folder):
    ours, prompts = mpkc.load(folder, fill="nan", kv_positions=4 * PAGE, fit_context=True), random_tokens(2, 63)
    # Unlike `submit`, this doesn't launch the kernel, so both requests start in one step.
    generations = [mpkc.Generation(ours, Request(prompt, 70, logprobs=5, ignore_eos=True)) for prompt in prompts]
    for prompt, generation in zip(prompts, generations, strict=True):
        assert_right(hybrid, prompt, generation)
    assert ours.statistics()["preemptions"] and ours.statistics()["rows"] <= 2 * 132 + PAGE


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.thorough(every=4)
def test_states_are_right_through_eviction_preemption_rollback_forks_and_cancels(seed, hybrid, folder):
    rng = random.Random(seed)
    ours = mpkc.load(folder, fill="nan", kv_positions=6 * PAGE, fit_context=True, jitter_seed=seed)
    stems, sequences, hits = random_tokens(2, 190), [ours.sequence()], 0
    for _ in range(5):
        prompts = [
            rng.choice(stems)[: rng.choice([62, 126, 128, 190])] + random_tokens(rng.randrange(3)) for _ in "abc"
        ]
        running = [(prompt, submit(ours, prompt, 5, temperature=1, seed=1)) for prompt in prompts]
        sequence = rng.choice(sequences)
        sequence.rollback(rng.choice([0, rng.randint(0, len(sequence))]) if len(sequence) < 150 else 100)
        tokens = stems[0][len(sequence) :][: rng.randint(1, 130)]
        running.append((sequence.tokens + tokens, submit(sequence, tokens, 3)))
        rng.choice(running)[1].cancel()
        for prompt, generation in running:
            assert_right(hybrid, prompt, generation)
            hits += generation.cached_tokens
        sequences.append(sequence.fork())
    assert hits


def test_a_late_mask_feeds_no_token_twice(hybrid, folder, monkeypatch):
    ours = mpkc.load(folder, fill="nan")
    request = Request([5] * 62, 5, grammar="start: /[a-z]{30}/", logprobs=5)
    (punctual,), _ = serve_all(ours, [request])
    gate, mask_after = threading.Semaphore(0), Matcher.mask_after
    monkeypatch.setattr(
        Matcher, "mask_after", lambda self, tokens: (tokens and gate.acquire(), mask_after(self, tokens))[1]
    )
    before, generation = ours.statistics()["rows"], ours.submit(request)
    for count in range(1, 5):
        while len(generation.tokens) < count:
            generation.poll()
        ours.generate([[7]], 2, ignore_eos=True)
        gate.release()
    assert_right(hybrid, request.tokens, generation)
    assert generation.tokens == punctual and ours.statistics()["rows"] - before > 62 + 4 + 4 * 2


@pytest.mark.thorough
def test_the_error_does_not_grow_over_4096_steps(hybrid, folder):
    prompt = random_tokens(4)
    assert_right(hybrid, prompt, submit(mpkc.load(folder), prompt, 4096, temperature=1, seed=1))


@pytest.mark.parametrize("options", [{"tp": 2}, {"dtype": "fp32"}, {"launch": "hybrid"}, {"quantize": "fp8"}], ids=str)
@pytest.mark.thorough
def test_a_state_is_right_under_other_options(options, hybrid, source, compile_model, tmp_path):
    with mpkc.load(compile_model(source, tmp_path, **OPTIONS | {"max_context": 200} | options), fill="nan") as ours:
        prompt = random_tokens(70)
        first, second = (submit(ours, prompt, 4) for _ in range(2))
        assert (first.result(), 0, PAGE) == (second.result(), first.cached_tokens, second.cached_tokens)
        if "quantize" not in options:
            assert_right(hybrid, prompt, second, 1e-4 if "dtype" in options else 0.03)


@pytest.mark.parametrize("dtype", ["fp16", "fp32"])
@pytest.mark.thorough(every=2)
def test_any_recurrence_runs_a_token_at_a_time(dtype, compile_model, tmp_path):
    model = Lstm()
    ours = mpkc.load(
        compile_model(save_pt2(model, tmp_path), tmp_path / "out", **OPTIONS | {"dtype": dtype}), fill="nan"
    )
    tokens = random_tokens(3, 9)
    assert worst_error(ours.run({"input_ids": tokens})["logits"], model.logits(tokens)) < TOLERANCE["fp16"]
    prompt = random_tokens(66)
    assert [hit_for(model, ours, prompt) for _ in range(2)] == [0, PAGE]
