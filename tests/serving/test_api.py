"""The Python API of a loaded model."""

import ml_dtypes
import numpy as np
import pytest
import torch
from models import TOLERANCE, assert_all_greedy, is_greedy, save_pt2, sequential, serve_all, worst_error
from torch import nn

import mpkc
from mpkc.errors import InputError


@pytest.fixture
def ours(decoder_folder):
    with mpkc.load(decoder_folder) as model:
        yield model


@pytest.mark.parametrize("steps_a_launch", [1, 5, 1000])
def test_more_requests_than_slots_are_each_continued_greedily(steps_a_launch, decoder, ours):
    requests = [mpkc.Request(torch.randint(101, (1 + 3 * i,)).tolist(), 12 - i) for i in range(7)]
    results, lasts = serve_all(ours, requests, steps_a_launch=steps_a_launch)
    assert_all_greedy(decoder, requests, results)
    assert [last.finish_reason for last in lasts] == ["length"] * 7


def test_a_request_ends_at_its_limit_a_stop_token_or_the_context(decoder, ours):
    (tokens,) = ours.generate([[1, 2, 3]], max_new_tokens=10)
    assert list(ours.stream([1, 2, 3], 10)) == tokens
    assert ours.generate([[1, 2, 3]], 0) == [[]]
    assert ours.generate([], 5) == []
    assert ours.generate([[1, 2, 3]], 10, stop_tokens=[tokens[4]]) == [tokens[: tokens.index(tokens[4]) + 1]]
    prompt = torch.randint(101, (78,)).tolist()
    (last,) = ours.generate([prompt], 10)
    assert len(last) == 3
    assert is_greedy(decoder, prompt, last)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "request 2: the prompt is empty"),
        ([101], {}, "token 101 is outside the vocabulary"),
        ([-1], {}, "token -1 is outside"),
        ([2**40], {}, "whole number"),
        ([1.5], {}, "whole number"),
        ("text", {}, "list of numbers"),
        ([1] * 81, {}, "--max-context 80"),
        ([1], {"max_new_tokens": -1}, "negative"),
        ([1], {"temperature": -0.1}, "temperature must be finite and not negative"),
        ([1], {"temperature": np.nan}, "temperature must be a finite number"),
        ([1], {"top_k": -1}, "top_k is negative"),
        ([1], {"top_p": 0}, "top_p must be above 0"),
        ([1], {"top_p": 1.5}, "at most 1"),
        ([1], {"seed": 2**64}, "seed must be a whole number"),
        ([1], {"stop_tokens": [500]}, "stop token 500"),
        ([1], {"stop_tokens": range(17)}, "16 stop tokens"),
    ],
)
def test_a_bad_request_is_refused_and_leaves_nothing_behind(prompt, options, message, ours):
    with pytest.raises(InputError, match=message):
        ours.generate([[1, 2], prompt], **options)
    assert len(ours.generate([[1]], 2)[0]) == 2
    assert np.isfinite(ours.run({"input_ids": [[1]]})["logits"]).all()


def test_an_unsigned_input_never_wraps(ours):
    assert np.isfinite(ours.run({"input_ids": np.uint64([[1]])})["logits"]).all()
    with pytest.raises(InputError, match="holds 18446744073709551615, which is too large"):
        ours.run({"input_ids": np.uint64([[2**64 - 1]])})


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"tokens": [[1]]}, r"maps \['input_ids'\]"),
        ({"input_ids": [1, 2]}, r"\[batch, length\]"),
        ({"input_ids": [[1.0]]}, "int32 or int64"),
        ({"input_ids": [[2**32 + 1]]}, "outside the vocabulary"),
        ({"input_ids": np.zeros((2, 0), int)}, "empty"),
        ({"input_ids": [[1], [1, 2]]}, "not a tensor"),
    ],
)
def test_bad_tokens_are_refused(inputs, message, ours):
    with pytest.raises(InputError, match=message):
        ours.run(inputs)


def test_weights_are_bound_by_name_and_checked(decoder, decoder_folder):
    flipped = mpkc.load(decoder_folder, weights={"head.weight": -decoder.head.weight.numpy()})
    assert worst_error(flipped.run({"input_ids": [[1, 2]]})["logits"], -decoder.logits([[1, 2]])) < TOLERANCE["fp16"]
    with pytest.raises(InputError, match="no weight 'head'"):
        mpkc.load(decoder_folder, weights={"head": decoder.head.weight})
    with pytest.raises(InputError, match=r"\[48, 101\], and the model needs \[101, 48\]"):
        mpkc.load(decoder_folder, weights={"head.weight": decoder.head.weight.T.contiguous()})
    flipped.close()
    with pytest.raises(InputError, match="closed"):
        flipped.generate([[1]])


def test_a_plain_model_takes_any_kind_of_tensor(arch, compile_model, tmp_path):
    model = sequential(nn.Linear(10, 20), nn.GELU(), nn.LayerNorm(20), nn.ReLU(inplace=True), nn.Linear(20, 5))
    ours = mpkc.load(compile_model(save_pt2(model, tmp_path), tmp_path / "out"))
    (source,), (result,) = ours.inputs, ours.outputs
    x = torch.randn(2, 9, 10).bfloat16().float()
    first = ours.run({source: x.numpy()})[result]
    assert worst_error(first, model(x)) < TOLERANCE["bf16"]

    device = "cpu" if arch == "host" else "cuda"
    arrays = [x.double().numpy(), x.numpy().astype(ml_dtypes.bfloat16), np.asfortranarray(x), x.numpy().astype(">f4")]
    for given in (*arrays, x.tolist(), x.bfloat16().to(device), x.mT.contiguous().mT.requires_grad_()):
        np.testing.assert_array_equal(ours.run({source: given})[result], first)
    into = torch.zeros(2, 9, 5, dtype=torch.bfloat16, device=device)
    assert ours.run({source: x}, outputs={result: into})[result] is into
    assert torch.equal(into.cpu(), torch.from_numpy(first).bfloat16())
    assert ours.run({source: x[:0]})[result].shape == (0, 9, 5)

    for inputs, outputs, message in [
        (x[..., :9].contiguous(), {}, r"the model needs \[2, 9, 10\]"),
        (x, {result: torch.zeros(9, 2, 5).transpose(0, 1)}, "not contiguous"),
        (x.long(), {}, "must be float32"),
        (x, {result: np.zeros((2, 9, 10), np.float32)[..., ::2]}, "writable, contiguous"),
        (x, {result: np.zeros((2, 9, 5))}, "must be float32"),
        (x, {result: into[:1]}, r"the model needs \[2, 9, 5\]"),
    ]:
        with pytest.raises(InputError, match=message):
            ours.run({source: inputs}, outputs=outputs)
    with pytest.raises(InputError, match="not a decoder"):
        ours.generate([[1]])


def test_a_run_follows_the_work_on_the_callers_stream(arch, decoder, ours):
    if arch == "host":
        pytest.skip("the emulator has no streams")
    stream, tokens = torch.cuda.Stream(), torch.zeros(2, 5, dtype=torch.int32, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        logits = ours.run({"input_ids": tokens.add_(7)}, stream=stream.cuda_stream)["logits"]
    assert worst_error(logits, decoder.logits([[7] * 5] * 2)) < TOLERANCE["fp16"]
