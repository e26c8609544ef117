"""Drawn tokens, against the exact distribution that transformers' own filters give."""

import numpy as np
import pytest
import torch
from models import Decoder, save_pt2
from transformers import TopKLogitsWarper, TopPLogitsWarper

import mpkc
from mpkc.errors import NotFiniteError

DRAWS = 1200


def exact(logits, temperature, top_k=0, top_p=1.0):
    scores = torch.tensor(logits, dtype=torch.float64)[None] / temperature
    scores = TopKLogitsWarper(top_k)(None, scores) if top_k else scores
    return TopPLogitsWarper(top_p)(None, scores)[0].softmax(-1).numpy()


def p_value(tokens, probabilities):
    """Of Pearson's chi-squared test, with the rare tokens pooled."""
    seen, expected = np.bincount(np.ravel(tokens), minlength=len(probabilities)), probabilities * np.size(tokens)
    if seen[expected == 0].any():
        return 0
    rare = expected < 5
    seen, expected = (np.append(counts[~rare], counts[rare].sum()) for counts in (seen, expected))
    terms = (seen - expected)[expected > 0] ** 2 / expected[expected > 0]
    return float(torch.special.gammaincc(torch.tensor((len(terms) - 1) / 2), torch.tensor(terms.sum() / 2)))


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        ([5], {"temperature": 1}),
        ([5], {"temperature": 0.6, "top_k": 7}),
        ([5], {"temperature": 1.5, "top_p": 0.5}),
        ([5, 6], {"temperature": 0.8, "top_k": 30, "top_p": 0.7}),
    ],
)
@pytest.mark.thorough(every=3)
def test_frequencies_fit_the_exact_distribution(prompt, options, decoder, server_folder):
    tokens = mpkc.load(server_folder, fill="nan").generate([prompt] * DRAWS, 1, seed=1, **options)
    logits = decoder.logits([prompt])[0, -1]
    assert p_value(tokens, exact(logits, **options)) > 1e-3
    assert p_value(tokens, exact(logits * 1.5, **options)) < 1e-3


@pytest.mark.thorough
def test_a_vocabulary_of_many_tokens_a_thread(compile_model, tmp_path):
    model = Decoder(vocabulary=4999, layers=1, width=16)
    ours = mpkc.load(compile_model(save_pt2(model, tmp_path), tmp_path / "out", max_context=8, dtype="fp16"))
    # Among so many, rounding could move the filters' borders, so they are applied to the kernel's own logits.
    logits = ours.sequence().logits([5])[0]
    for options in (
        {"temperature": 0.2},
        {"temperature": 2, "top_k": 20},
        {"temperature": 2, "top_k": 4},
        {"temperature": 0.5, "top_p": 0.2},
    ):
        assert p_value(ours.generate([[5]] * 320, 1, seed=1, **options), exact(logits, **options)) > 1e-3


def test_the_heads_tiles_draw_what_a_pass_over_all_logits_does(server_folder):
    ours, prompts = mpkc.load(server_folder, fill="nan"), [[token] for token in range(48)]
    by_tiles = ours.generate(prompts, 3, temperature=0.7, seed=2)
    assert by_tiles == ours.generate(prompts, 3, temperature=0.7, top_p=1 - 1e-7, seed=2)
    assert by_tiles != ours.generate(prompts, 3)


def test_each_position_has_a_draw_of_its_own_and_ties_stay(decoder, server_folder):
    ours = mpkc.load(server_folder, weights={"head.weight": torch.zeros_like(decoder.head.weight)})
    tokens = np.array(ours.generate([[1]] * 16, 41, temperature=1, top_k=3, seed=0))
    uniform = np.full(101, 1 / 101)
    assert p_value(tokens, uniform) > 1e-3
    assert p_value(np.diff(tokens) % 101, uniform) > 1e-3
    assert p_value((tokens[1:, :-1] - tokens[:-1, 1:]) % 101, uniform) > 1e-3


def test_a_seed_decides_the_tokens_in_any_company(decoder_folder):
    ours = mpkc.load(decoder_folder)
    together = ours.generate([[1]] * 3, 12, temperature=1, seed=2**64 - 1)
    assert together == [list(ours.stream([1], 12, temperature=1, seed=seed)) for seed in (2**64 - 1, 0, 1)]
    assert together[0] != together[1]
    assert ours.generate([[1]], 12, temperature=1) != ours.generate([[1]], 12, temperature=1)
    stop = together[1][5]
    assert ours.generate([[1]], 12, temperature=1, seed=0, stop_tokens=[stop]) == [
        together[1][: together[1].index(stop) + 1]
    ]


@pytest.mark.parametrize("options", [{"top_k": 1}, {"top_p": 1e-60}, {"temperature": 1e-60}])
def test_the_narrowest_settings_take_the_best_token(options, decoder_folder):
    ours = mpkc.load(decoder_folder)
    assert ours.generate([[1, 2]], 6, **{"temperature": 5} | options) == ours.generate([[1, 2]], 6)


@pytest.mark.parametrize("prompt", [[1], [1, 2]])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_one_logit_that_is_not_finite_is_an_error(prompt, value, decoder, decoder_folder):
    head = decoder.head.weight.clone()
    head[77, 0] = value
    ours = mpkc.load(decoder_folder, weights={"head.weight": head})
    for temperature in (0, 1):
        with pytest.raises(NotFiniteError, match=f"position {len(prompt) - 1}"):
            ours.generate([prompt], 1, temperature=temperature, top_k=2)
