"""With a drafter, every request gives what it gives without one, and takes fewer steps."""

import json
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from commands import fail, succeed
from drafters import SmallDecoder, expected_counts
from hf_models import Reference, make_model
from models import TOLERANCE, is_greedy, random_tokens, serve_all, worst_error
from servers import NAME, serving
from text_models import chat_tokenizer, save_tokenizer

import mpkc
from mpkc import Request

PAGE, CONTEXT = 64, 320
OPTIONS = {"dtype": "fp16", "max_context": CONTEXT, "max_batch": 4, "workers": 2}
SIZES = {"vocab_size": chat_tokenizer().get_vocab_size(), "max_position_embeddings": CONTEXT, "eos_token_id": 2}


@pytest.fixture(scope="module")
def target():
    return make_model("qwen3", tie_word_embeddings=False, **SIZES)


@pytest.fixture(scope="module")
def drafter(target):
    torch.manual_seed(0)
    return SmallDecoder(target, noise=0.05)


@pytest.fixture(scope="module")
def sources(target, drafter, tmp_path_factory):
    target.save_pretrained(folder := tmp_path_factory.mktemp("target"))
    return save_tokenizer(folder, chat_tokenizer()), drafter.save(tmp_path_factory.mktemp("drafter"))


@pytest.fixture(scope="module", params=[(2, 2, 1), pytest.param((1,) * 5, marks=pytest.mark.thorough)], ids=str)
def branches(request):
    return request.param


@pytest.fixture(scope="module")
def folder(branches, sources, compile_model, tmp_path_factory):
    return compile_model(sources[0], tmp_path_factory.mktemp("out"), draft=sources[1], draft_tree=branches, **OPTIONS)


def always(folder, **options):
    return mpkc.load(folder, **{"speculate": "always", "fill": "nan", "jitter_seed": 1} | options)


def plain_answers(folder, requests):
    with mpkc.load(folder, speculate="never") as plain:
        answers = serve_all(plain, requests)[0]
        assert plain.statistics()["draft_tokens"] == 0
        return answers


def test_a_greedy_request_accepts_what_pytorch_predicts(target, drafter, branches, folder):
    ours, counts = always(folder), Counter()
    for prompt in (random_tokens(1), random_tokens(55)):
        generation = ours.submit(Request(prompt, 24, ignore_eos=True))
        assert is_greedy(Reference(target), prompt, generation.result())
        rounds, _, accepted = generation.draft_counts
        assert (rounds, accepted) == expected_counts(drafter, branches, prompt, generation.tokens)
        counts.update(generation.draft_counts._asdict())
    totals = ours.statistics()
    assert (totals["draft_tokens"], totals["accepted_draft_tokens"]) == (counts["drafted"], counts["accepted"])
    assert totals["steps"] == counts["rounds"] + 2 < 24


def test_every_way_of_sampling_gives_the_tokens_of_plain_decoding(folder):
    fields = [
        {"temperature": 1},
        {"temperature": 0.7, "top_k": 20, "top_p": 0.9},
        {"temperature": 1.3, "min_p": 0.05, "repetition_penalty": 1.3},
        {"presence_penalty": 0.3, "frequency_penalty": 0.2, "logit_bias": {5: 2.5}},
    ]
    requests = [Request(random_tokens(9), 14, ignore_eos=True, seed=seed, **each) for seed, each in enumerate(fields)]
    wanted, ours = plain_answers(folder, requests), always(folder)
    together, last_updates = serve_all(ours, requests)
    assert together == wanted == [ours.submit(request).result() for request in requests]
    # The drafter samples with the target's noise, so even at a high temperature it is often right.
    assert last_updates[0].draft_counts.accepted >= 8


def test_log_probabilities_are_those_of_the_accepted_path(target, folder):
    prompt = random_tokens(5)
    generation = always(folder).submit(Request(prompt, 16, ignore_eos=True, logprobs=3, temperature=1, seed=1))
    rows = torch.tensor(Reference(target).logits([prompt + generation.result()])[0, 4:-1]).log_softmax(-1).numpy()
    for token, logprob, row in zip(generation.tokens, generation.logprobs, rows, strict=True):
        assert [logprob.logprob, *logprob.top.values()] == pytest.approx(row[[token, *logprob.top]], abs=0.02)
    assert generation.draft_counts.accepted > 4


def test_stops_limits_and_the_end_of_the_context_cut_an_accepted_run(folder):
    ours, prompt = always(folder), random_tokens(PAGE - 4)
    (tokens,) = plain_answers(folder, [request := Request(prompt, 9, ignore_eos=True)])
    for count in range(1, 9):
        assert ours.submit(replace(request, max_new_tokens=count)).result() == tokens[:count]
        stopped = ours.submit(replace(request, stop_tokens=[tokens[count]]))
        assert (stopped.result(), stopped.finish_reason) == (tokens[: tokens.index(tokens[count]) + 1], "stop")
    assert ours.statistics()["accepted_draft_tokens"] > 30
    last = Request(random_tokens(CONTEXT - 14), 30, ignore_eos=True)
    assert [ours.submit(last).result()] == plain_answers(folder, [last])


def test_a_request_under_a_grammar_decodes_plainly_beside_others(folder):
    requests = [Request([5], 8, grammar="start: /[a-z]{40}/"), Request([9], 20, ignore_eos=True)]
    answers, (constrained, free) = serve_all(always(folder), requests)
    assert answers == plain_answers(folder, requests)
    assert constrained.draft_counts.drafted == 0 < free.draft_counts.accepted


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.thorough(every=4)
def test_drafts_stay_good_through_preemption_hits_rollbacks_and_cancels(seed, target, drafter, branches, folder):
    rng, reference = random.Random(seed), Reference(target)
    ours = always(folder, kv_positions=CONTEXT, steps_a_launch=3, jitter_seed=seed)
    stems, sequence, further_rounds = random_tokens(2, 130), ours.sequence(), []
    for _ in range(3):
        prompts = [rng.choice(stems)[: rng.choice([50, 63, 64, 120, 128])] + random_tokens(1) for _ in "abc"]
        running = [(prompt, ours.submit(Request(prompt, 20, ignore_eos=True))) for prompt in prompts]
        sequence.rollback(rng.randint(0, len(sequence) // 2))
        more = random_tokens(rng.choice([1, 40]))
        running.append((sequence.tokens + more, sequence.submit(Request(more, 20, ignore_eos=True))))
        next(iter(cancelled := running.pop(rng.randrange(4))[1]))
        cancelled.cancel()
        for prompt, generation in running:
            assert is_greedy(reference, prompt, generation.result())
            rounds, _ = expected_counts(drafter, branches, prompt, generation.tokens)
            further_rounds.append(generation.draft_counts.rounds - rounds)
    # A round has no drafts if a prompt fills the step, or if no page is left for them.
    assert np.median(further_rounds) <= 1 and max(further_rounds) <= 4
    sequence.close()
    ours.generate([[1]], 1)
    assert ours.statistics()["kv_positions_held"] == 0


def test_a_drafter_that_gives_nan_changes_no_token_and_auto_gives_up_on_it(drafter, folder):
    request = Request(random_tokens(4), 120, ignore_eos=True)
    (wanted,) = plain_answers(folder, [request])
    broken = {"drafter/model.layers.0.self_attn.v_proj.weight": torch.full((64, 40), torch.nan)}
    assert always(folder, weights=broken).submit(replace(request, max_new_tokens=9)).result() == wanted[:9]
    ours = mpkc.load(folder, weights=broken)
    assert ours.submit(request).result() == wanted
    assert ours.statistics()["draft_rounds"] <= 8


@pytest.mark.thorough
def test_sampled_frequencies_are_the_targets(target, folder):
    """The second token is the first that a draft can give. The bias leaves three tokens to choose from."""
    allowed, prompt, count = [10, 11, 12], [3, 4], 900
    request = Request(prompt, 4, temperature=1, logit_bias=dict.fromkeys(allowed, 30), ignore_eos=True)
    weight = target.lm_head.weight.clone()
    weight[[token for token in range(len(weight)) if token not in allowed]] = 0
    ours = always(folder, jitter_seed=0, weights={"drafter/lm_head.weight": 10 * weight})
    answers, _ = serve_all(ours, [replace(request, seed=seed) for seed in range(count)])
    assert ours.statistics()["accepted_draft_tokens"] > count / 5
    paths = torch.cartesian_prod(*[torch.arange(3)] * 3)
    tokens = torch.cat([torch.tensor(prompt).expand(27, 2), torch.tensor(allowed)[paths]], 1)
    chances = target(tokens).logits[:, 1:-1, allowed].double().softmax(-1).gather(2, paths[..., None]).prod(1)[:, 0]
    seen = Counter(tuple(answer[:3]) for answer in answers)
    observed, expected = torch.tensor([seen[tuple(path)] for path in tokens[:, 2:].tolist()]), chances * count
    chi_squared = ((observed - expected) ** 2 / expected).sum()
    assert torch.special.gammaincc(torch.tensor(26 / 2), chi_squared / 2) > 0.01


def test_the_commands_report_rounds(folder, sources, tmp_path):
    (requests := tmp_path / "requests.jsonl").write_text('{"tokens": [3, 4], "max_new_tokens": 12}\n')
    answer = json.loads(succeed("generate", folder, "--requests", requests, "--json", "--speculate=always"))
    assert answer["rounds"] + answer["accepted"] == 11 and answer["drafted"] >= answer["accepted"] > 0
    timed = json.loads(succeed("bench", folder, "--accept=3", "--steps=2", "--context=9", "--json"))
    assert (timed["acceptance_forced"], timed["tokens_per_round"], "ms_per_round" in timed) == (True, 3, True)
    assert "a round gives up to" in fail("bench", folder, "--accept=9")
    assert "(draft)" in succeed("inspect", folder)


@pytest.mark.thorough
def test_the_server_streams_the_same_text_and_counts_drafts(folder):
    def streamed(server, **fields):
        chunks = server.client.completions.create(
            model=NAME, prompt="Once", max_tokens=30, temperature=0, stream=True, **fields
        )
        return "".join(chunk.choices[0].text for chunk in chunks)

    with serving(folder, "--speculate=never") as plain, serving(folder, "--speculate=always") as ours:
        text = streamed(plain)
        assert streamed(ours) == text
        assert streamed(ours, stop=text[12:14]) == text[: text.index(text[12:14])]
        counts = [
            ours.metric(f"spec_decode_num_{name}_total") for name in ("drafts", "accepted_tokens", "draft_tokens")
        ]
        assert 0 < counts[0] < counts[1] < counts[2]


def test_a_rounded_drafter_leaves_the_target_as_it_is(target, sources, compile_model, tmp_path):
    """The drafter is the target itself, so only its rounding can make a draft wrong."""
    options = OPTIONS | {"max_batch": 1, "prefill_rows": 128}
    folder = compile_model(sources[0], tmp_path, draft=sources[0], draft_quantize="int4", **options)
    generation = always(folder).submit(Request(prompt := random_tokens(9), 40, ignore_eos=True))
    assert is_greedy(Reference(target), prompt, generation.result())
    assert 5 < generation.draft_counts.accepted < generation.draft_counts.drafted
    stored = json.loads((folder / "manifest.json").read_text())["weights"]
    assert {"lm_head.weight", "drafter/lm_head.weight.int4"} == {name for name in stored if "lm_head" in name}


def test_a_model_without_a_drafter_refuses_to_speculate(decoder_folder):
    with pytest.raises(mpkc.MpkcError, match="has no drafter; compile it with --draft"):
        mpkc.load(decoder_folder, speculate="always")


def looked_up(tokens, indexed, count):
    """Continues the latest match of the longest n-gram, among the first `indexed` tokens."""
    for n in (4, 3, 2):
        if ends := [end for end in range(n, indexed) if tokens[end - n : end] == tokens[-n:]]:
            return (tokens[ends[-1] :] * count)[:count]
    return []


def lookup_counts(prompt, tokens, depth):
    done, indexed, rounds, drafted = 1, len(prompt), 0, 0
    while done < len(tokens):
        drafts = looked_up(prompt + tokens[:done], indexed, min(depth, len(tokens) - done - 1))
        accepted = int(np.cumprod([draft == token for draft, token in zip(drafts, tokens[done:], strict=False)]).sum())
        done, indexed, rounds, drafted = done + accepted + 1, len(prompt) + done, rounds + 1, drafted + len(drafts)
    return rounds, drafted, len(tokens) - 1 - rounds


@pytest.mark.parametrize(
    ("family", "fields", "options"),
    [
        ("qwen3_5_text", {"linear_value_head_dim": 16}, {"draft_tokens": 20}),
        ("lfm2", {}, {"tp": 2}),
        ("nemotron_h", {"time_step_min": 1e-9}, {}),
        ("gemma2", {"sliding_window": 30}, {}),
        ("mixtral", {}, {"launch": "hybrid"}),
        ("deepseek_v3", {}, {"max_batch": 64}),
        ("bloom", {}, {"quantize": "int4"}),
    ],
)
@pytest.mark.thorough(every=7)
def test_lookup_leaves_no_trace_of_rejected_drafts(family, fields, options, compile_model, tmp_path):
    """A bias leaves three tokens, so n-grams repeat, and their continuations are often wrong."""
    model = make_model(family, max_position_embeddings=CONTEXT, **fields)
    for name, weight in model.named_parameters():
        if family == "qwen3_5_text" and name.endswith("norm.weight") and "linear_attn" not in name:
            weight.sub_(1)  # These norms add one to their weights.
    model.save_pretrained(tmp_path)
    folder = compile_model(tmp_path, tmp_path / "out", draft="lookup", **OPTIONS | options)
    prompt, bias = torch.randint(10, 13, (50,)).tolist(), dict.fromkeys((10, 11, 12), 30)
    request = Request(prompt, 90, temperature=0.5, seed=1, logit_bias=bias)
    with always(folder) as ours, ours.sequence() as sequence:
        generation = sequence.submit(request)
        tokens, logits = generation.result(), sequence.logits([4, 5])
        assert generation.draft_counts == lookup_counts(prompt, tokens, ours.draft_depth)
        assert 10 < generation.draft_counts.accepted < generation.draft_counts.drafted - 10
    with mpkc.load(folder, speculate="never") as plain, plain.sequence() as sequence:
        assert sequence.submit(request).result() == tokens
        assert worst_error(logits, sequence.logits([4, 5])) < TOLERANCE["fp16"]
    with mpkc.load(folder) as auto:
        assert serve_all(auto, [request] * 3)[0] == [tokens] * 3
