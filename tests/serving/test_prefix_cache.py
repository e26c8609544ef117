"""Requests share the KV of equal prefixes. A hit gives what a miss gives, and no page is lost."""

import random

import numpy as np
import pytest
import torch
from models import TOLERANCE, random_tokens, serve_all, worst_error

import mpkc
from mpkc import Request

PAGE = 64


def cached_for(model, prompt, count=1, **fields):
    generation = model.submit(Request(prompt, count, **fields))
    generation.result()
    return generation.cached_tokens


def assert_right(decoder, prompt, generation):
    """Log-probabilities show a wrong page where greedy tokens might not."""
    rows = torch.tensor(decoder.logits([prompt + generation.tokens])[0, len(prompt) - 1 :]).log_softmax(-1).numpy()
    for logprob, row in zip(generation.logprobs, rows, strict=False):
        assert list(logprob.top.values()) == pytest.approx(row[list(logprob.top)], abs=0.03)


def assert_no_page_is_held(model):
    model.generate([[1]], 1)  # The kernel frees closed sequences when it next runs.
    assert model.statistics()["kv_positions_held"] == 0


@pytest.mark.parametrize(("length", "hit"), [(64, 0), (65, 64), (128, 64), (200, 192)])
def test_a_repeated_prompt_computes_only_its_last_page(length, hit, decoder, server_folder):
    ours, prompt = mpkc.load(server_folder, fill="nan"), random_tokens(length)
    assert cached_for(ours, prompt) == 0
    generation = ours.submit(Request(prompt, 3, logprobs=5))
    generation.result()
    assert (generation.cached_tokens, ours.statistics()["rows"]) == (hit, 2 * length + 2 - hit)
    assert_right(decoder, prompt, generation)


def test_a_page_is_found_only_after_the_same_prefix_and_under_the_same_salt(server_folder):
    ours, first, second = mpkc.load(server_folder), random_tokens(PAGE), random_tokens(PAGE)
    assert cached_for(ours, [*first, *second, 1], cache_salt="a") == 0
    assert cached_for(ours, [*first, *second, 2], cache_salt="a") == 2 * PAGE
    assert cached_for(ours, [*first, *second[:-1], (second[-1] + 1) % 101, 2], cache_salt="a") == PAGE
    assert cached_for(ours, [*second, *second, 1], cache_salt="a") == 0
    assert cached_for(ours, [*first, 1], cache_salt="b") == cached_for(ours, [*first, 1]) == 0


def test_a_sequence_keeps_its_salt_for_appends_and_forks(server_folder):
    ours, tokens = mpkc.load(server_folder), random_tokens(70)
    sequence = ours.sequence(cache_salt="a")
    sequence.append(tokens)
    assert (cached_for(ours, tokens), cached_for(sequence.fork(), [1])) == (0, PAGE)


def test_the_next_turn_finds_the_pages_of_the_answer(server_folder):
    ours, prompt = mpkc.load(server_folder), random_tokens(120)
    (answer,) = ours.generate([prompt], 12, temperature=1)
    assert cached_for(ours, prompt + answer + [1]) == 2 * PAGE


def test_the_least_recently_used_prefix_loses_its_end_first(server_folder):
    ours = mpkc.load(server_folder, kv_positions=5 * PAGE, fit_context=True)
    first, second, third = random_tokens(129), random_tokens(129), random_tokens(65)
    assert [cached_for(ours, prompt) for prompt in (first, second, first, third, first)] == [0, 0, 128, 0, 128]
    assert cached_for(ours, second) == PAGE


def test_without_the_cache_a_request_repeats_exactly(server_folder):
    ours, request = mpkc.load(server_folder, prefix_cache=False), Request(random_tokens(130), 2, logprobs=3)
    first, second = (serve_all(ours, [request])[1][0] for _ in range(2))
    assert (second.cached_tokens, second.logprobs[-1]) == (0, first.logprobs[-1])
    assert ours.statistics()["kv_positions_cached"] == 0


def test_a_prompt_that_is_scored_takes_no_hit(server_folder):
    ours, prompt = mpkc.load(server_folder), random_tokens(70)
    assert cached_for(ours, prompt) == cached_for(ours, prompt, prompt_logprobs=0) == 0


def test_forks_share_pages_and_go_their_own_ways(decoder, server_folder):
    ours, tokens = mpkc.load(server_folder, fill="nan"), random_tokens(140)
    parent = ours.sequence()
    parent.append(tokens)
    child = parent.fork()
    child.append([5])
    assert (ours.statistics()["rows"], ours.statistics()["kv_positions_held"]) == (140 + 13, 4 * PAGE)
    # Each now writes into the range of a page that both had.
    for sequence, count in ((parent, 30), (child, 0), (child, 50), (parent, 0)):
        sequence.rollback(count)
        got = sequence.logits(random_tokens(20))
        assert worst_error(got, decoder.logits([sequence.tokens])[0, -20:]) < TOLERANCE["fp16"]
    parent.close()
    child.close()
    assert_no_page_is_held(ours)


def test_a_rollback_takes_a_page_out_of_the_cache(decoder, server_folder):
    ours, tokens = mpkc.load(server_folder, fill="nan"), random_tokens(70)
    sequence = ours.sequence()
    sequence.append(tokens)
    sequence.rollback(40)
    sequence.append(random_tokens(10))
    generation = ours.submit(Request(tokens, 1, logprobs=5))
    generation.result()
    assert generation.cached_tokens == 0
    assert_right(decoder, tokens, generation)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.thorough(every=3)
def test_hits_are_right_through_eviction_preemption_rollback_and_cancels(seed, decoder, server_folder):
    rng = random.Random(seed)
    ours = mpkc.load(server_folder, fill="nan", kv_positions=5 * PAGE, fit_context=True, jitter_seed=seed)
    stems, sequences, hits = random_tokens(2, 190), [ours.sequence()], 0
    for _ in range(5):
        prompts = [
            rng.choice(stems)[: rng.choice([62, 126, 128, 190])] + random_tokens(rng.randrange(3)) for _ in range(3)
        ]
        running = [(prompt, ours.submit(Request(prompt, 5, temperature=1, seed=1, logprobs=5))) for prompt in prompts]
        sequence = rng.choice(sequences)
        sequence.rollback(rng.randint(max(len(sequence) - 150, 0), len(sequence)))
        tokens = stems[0][len(sequence) :][: rng.randint(1, 130)]
        running.append((sequence.tokens + tokens, sequence.submit(Request(tokens, 3, logprobs=5))))
        rng.choice(running)[1].cancel()
        for prompt, generation in running:
            generation.result()
            assert_right(decoder, prompt, generation)
            hits += generation.cached_tokens
        sequences.append(sequence.fork())
    assert hits and ours.statistics()["evictions"]
    for sequence in sequences:
        sequence.close()
    assert_no_page_is_held(ours)


def test_a_preempted_request_resumes_from_its_own_pages(decoder, server_folder):
    ours = mpkc.load(server_folder, fill="nan", kv_positions=6 * PAGE, fit_context=True)
    prompts = random_tokens(2, 126)
    # `submit` would launch the kernel, and on a GPU the first request could end before the second has grown.
    generations = [mpkc.Generation(ours, Request(prompt, 70, logprobs=3)) for prompt in prompts]
    for prompt, generation in zip(prompts, generations, strict=True):
        assert len(generation.result()) == 70
        assert_right(decoder, prompt, generation)
    assert ours.statistics()["preemptions"]
    assert np.ceil((ours.statistics()["rows"] - 2 * 195) / PAGE) <= 1


def test_the_context_shrinks_to_the_cache_only_on_request(server_folder):
    ours = mpkc.load(server_folder, kv_positions=PAGE, fit_context=True)
    assert ours.max_context == PAGE
    assert len(ours.generate([[1] * 62], 9)[0]) == 3
    with pytest.raises(mpkc.errors.InputError, match="the KV cache has room for 64"):
        ours.generate([[1] * 65], 1)
