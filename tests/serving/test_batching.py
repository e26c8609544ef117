"""Continuous batching: whatever the planner does, each request gets what PyTorch gives it alone."""

import random

import numpy as np
import pytest
from models import STEPS, TOLERANCE, assert_all_greedy, random_tokens, serve_all, worst_error

import mpkc
from mpkc import Request
from mpkc.errors import InputError, NotFiniteError


def mixed_requests(count, longest, **options):
    rng = random.Random(count)
    return [Request(random_tokens(rng.randint(1, longest)), rng.randint(1, 9), **options) for _ in range(count)]


@pytest.mark.parametrize("batch", [1, 2, 3, 5, 16])
@STEPS
def test_every_row_of_a_batch_is_right(batch, step_rows, decoder, server_folder):
    ours = mpkc.load(server_folder, step_rows=step_rows, fill="nan")
    tokens = random_tokens(batch, 19)
    assert worst_error(ours.run({"input_ids": tokens})["logits"], decoder.logits(tokens)) < TOLERANCE["fp16"]
    assert bool(ours.statistics()["wide_steps"]) == (step_rows is None)


@STEPS
def test_logits_do_not_depend_on_the_slot_or_the_neighbours(step_rows, server_folder):
    ours, prompt = mpkc.load(server_folder, step_rows=step_rows), random_tokens(9)
    alone = ours.run({"input_ids": [prompt]})["logits"][0]
    for batch, slot in ((2, 1), (7, 3), (16, 15)):
        tokens = random_tokens(batch, 9)
        tokens[slot] = prompt
        assert worst_error(ours.run({"input_ids": tokens})["logits"][slot], alone) < TOLERANCE["fp16"] / 4


def test_fifty_requests_pass_through_four_slots_in_one_launch(decoder, decoder_folder):
    ours, requests = mpkc.load(decoder_folder, steps_a_launch=1000, fill="nan"), mixed_requests(50, 70)
    assert_all_greedy(decoder, requests, serve_all(ours, requests)[0])
    counts = ours.statistics()
    assert counts["launches"] == 1
    assert counts["rows"] == sum(len(request.tokens) + request.max_new_tokens - 1 for request in requests)
    # A slot is filled in the step after it is freed.
    assert counts["steps"] <= sum(request.max_new_tokens for request in requests) / 4 + 9


def test_the_schedule_depends_on_the_requests_alone(decoder_folder):
    requests, outcomes = mixed_requests(14, 70, temperature=1, seed=3), []
    for options in ({"fill": "zero"}, {"fill": "nan", "jitter_seed": 1, "steps_a_launch": 3}, {"steps_a_launch": 1}):
        ours = mpkc.load(decoder_folder, kv_positions=192, step_rows=40, **options)
        tokens, counts = serve_all(ours, requests)[0], ours.statistics()
        outcomes.append((tokens, counts["steps"], counts["wide_steps"], counts["rows"]))
    assert outcomes[0] == outcomes[1] == outcomes[2]


def test_requests_that_outgrow_the_cache_are_preempted_and_computed_again(decoder, server_folder):
    ours = mpkc.load(server_folder, kv_positions=1100, fill="nan")
    requests = [Request(random_tokens(length), 75) for length in (300, 60, 120, 63, 250)]
    assert_all_greedy(decoder, requests, serve_all(ours, requests)[0])
    assert ours.statistics()["preemptions"] > 0


def test_a_cache_of_one_context_serves_requests_in_turn(decoder, decoder_folder):
    ours = mpkc.load(decoder_folder, kv_positions=80, fill="nan")
    requests = [Request(random_tokens(length), 6) for length in (75, 1, 62, 2, 70)]
    assert_all_greedy(decoder, requests, serve_all(ours, requests)[0])
    with pytest.raises(InputError, match="kv_positions must be from the context of 80"):
        mpkc.load(decoder_folder, kv_positions=79)


def test_a_running_request_gets_a_token_from_every_chunk_of_a_long_prompt(decoder, server_folder):
    ours = mpkc.load(server_folder, step_rows=128)
    requests = [Request([1], 5), Request(random_tokens(5 * 127), 1)]
    assert_all_greedy(decoder, requests, serve_all(ours, requests)[0])
    assert (ours.statistics()["steps"], ours.statistics()["wide_steps"]) == (5, 5)


def test_others_go_on_beside_a_request_that_is_refused_or_fails(decoder, decoder_folder):
    table = decoder.embedding.weight.clone()
    table[9] = np.nan
    ours = mpkc.load(decoder_folder, weights={"embedding.weight": table})
    good = Request([1, 2, 3], 4)
    bad = [Request([]), Request([101]), Request([1] * 81), Request([1], temperature=-1), Request([4, 9, 4])]
    tokens, ends = serve_all(ours, [good, *bad, good], keep_going=True)
    assert_all_greedy(decoder, [good, good], [tokens[0], tokens[-1]])
    assert tokens[1:-1] == [[]] * 5
    assert [type(end.error) for end in ends[1:-1]] == [InputError] * 4 + [NotFiniteError]
    assert [end.finish_reason for end in ends] == ["length", *["error"] * 5, "length"]
    assert ours.statistics()["rows"] == 2 * (3 + 3) + 3
