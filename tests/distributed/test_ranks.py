"""A split model at work, with a process for each rank."""

import json
import multiprocessing
import os
import secrets
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import succeed
from models import TOLERANCE, Decoder, is_greedy, random_tokens, save_pt2, save_tuning, worst_error
from sparse_models import SparseDecoder

import mpkc
from mpkc import Request
from mpkc.artifact.summary import summarise
from mpkc.errors import InputError, RankError

OPTIONS = {"dtype": "fp16", "max_context": 160, "max_batch": 4, "workers": 3}
MPKC = [sys.executable, "-P", "-m", "mpkc"]


@pytest.fixture(scope="module")
def folder(decoder_file, compile_model, tmp_path_factory):
    return compile_model(decoder_file, tmp_path_factory.mktemp("split"), tp=2, prefill_rows=256, **OPTIONS)


@pytest.fixture
def as_rank_0(arch):
    """NVSHMEM starts once in a process's life, so on a GPU each scenario gets its own."""

    def run(scenario, *arguments):
        if arch == "host":
            return scenario(*arguments)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(scenario, *arguments).result()

    return run


def score(folder, options, *batches):
    with mpkc.load(folder, **options) as model:
        return [model.run({"input_ids": tokens})["logits"] for tokens in batches]


@pytest.mark.parametrize(
    ("step_rows", "shapes"),
    [(1, [(1, 3), (3, 4)]), (None, [(2, 150), (1, 2), (1, 9), (3, 9), (1, 50)])],
    ids=["decode", "prefill"],
)
def test_logits_are_right_and_repeat_under_delays(step_rows, shapes, decoder, folder, as_rank_0):
    batches = [random_tokens(*shape) for shape in shapes]
    results = as_rank_0(score, folder, {"step_rows": step_rows}, *batches)
    delayed = as_rank_0(score, folder, {"step_rows": step_rows, "jitter_seed": 5, "fill": "nan"}, *batches)
    for tokens, got, again in zip(batches, results, delayed, strict=True):
        assert worst_error(got, decoder.logits(tokens)) < TOLERANCE["fp16"]
        assert np.array_equal(got, again)


@pytest.mark.thorough
def test_a_batch_of_64_and_stream_k(compile_model, as_rank_0, tmp_path):
    model, tuning = Decoder(width=128, hidden=512, layers=1), save_tuning(tmp_path, stream_k={"32": True, "64": True})
    options = OPTIONS | {"max_batch": 64, "tuning": tuning}
    folder = compile_model(save_pt2(model, tmp_path), tmp_path / "out", tp=2, **options)
    batches = [random_tokens(*shape) for shape in ((64, 2), (20, 2), (33, 1))]
    for tokens, got in zip(batches, as_rank_0(score, folder, {"step_rows": 1, "fill": "nan"}, *batches), strict=True):
        assert worst_error(got, model.logits(tokens)) < TOLERANCE["fp16"]


def serve_arrivals(folder, requests):
    with mpkc.load(folder, kv_positions=192, steps_a_launch=5, fill="nan") as model:
        running = []
        for request in requests:
            running.append(model.submit(request))
            if len(running) % 3 == 0:
                with model.submit(Request([5], 100, ignore_eos=True)) as dropped:
                    next(iter(dropped))
        return [generation.result() for generation in running], model.statistics()


def test_requests_arrive_at_any_time_and_sample(decoder, folder, as_rank_0):
    lengths = [1, 140, 3, 60, 62, 9, 2, 30]
    requests = [Request(random_tokens(n), 8, temperature=i % 2, top_k=3, seed=i) for i, n in enumerate(lengths)]
    results, statistics = as_rank_0(serve_arrivals, folder, requests)
    assert statistics["launches"] > 2
    drawn = []
    for request, tokens in zip(requests, results, strict=True):
        logits = decoder.logits([request.tokens + tokens])[0, len(request.tokens) - 1 : -1]
        assert np.all(logits[np.arange(8), tokens] > np.sort(logits)[:, -3 if request.temperature else -1] - 0.02)
        drawn += [token for token, best in zip(tokens, logits.argmax(-1), strict=True) if token != best]
    assert min(drawn) < 50 < max(drawn), "draws come from the logits of both ranks"


@pytest.mark.thorough
def test_experts_on_four_ranks_with_operator_wide_events(compile_model, as_rank_0, tmp_path):
    model, options = SparseDecoder(), OPTIONS | {"max_batch": 1, "workers": 2}
    folder = compile_model(save_pt2(model, tmp_path), tmp_path / "out", tp=4, hand_over="operator", **options)
    batches = model.tokens_without_ties(1, 20), model.tokens_without_ties(2, 1)
    for tokens, got in zip(batches, as_rank_0(score, folder, {"deadline": 30}, *batches), strict=True):
        assert worst_error(got, model.logits(tokens)) < TOLERANCE["fp16"]


@pytest.mark.thorough
def test_ranks_read_packed_weights(compile_model, as_rank_0, tmp_path):
    model, options = (
        Decoder(layers=1, width=128, hidden=256, head_dim=64, vocabulary=112),
        {"max_context": 20, "max_batch": 1},
    )
    folder = compile_model(save_pt2(model, tmp_path), tmp_path / "out", tp=2, weights="packed", workers=2, **options)
    summary = summarise(folder / "graph.bin")
    assert summary["packed_bytes"] == summary["weight_bytes_a_step"]
    batches = random_tokens(1, 20), random_tokens(1, 1)
    for tokens, got in zip(batches, as_rank_0(score, folder, {}, *batches), strict=True):
        assert worst_error(got, model.logits(tokens)) < TOLERANCE["bf16"]


def start_rank(folder, rank, *command, launcher=("RANK", "WORLD_SIZE", "MASTER_PORT"), job):
    environment = os.environ | dict(zip(launcher, (str(rank), "2", job), strict=True))
    return subprocess.Popen(
        [*MPKC, command[0], folder, *map(str, command[1:])], env=environment, stdout=-1, stderr=-1, text=True
    )


def outcome(process):
    output, errors = process.communicate(timeout=120)
    return process.returncode, output, errors


@pytest.fixture
def requests_file(tmp_path):
    (tmp_path / "requests").write_text('{"tokens": [1, 2, 3], "max_new_tokens": 5}')
    return tmp_path / "requests"


def test_a_command_runs_under_torchrun_under_mpi_and_by_itself(decoder, folder, requests_file):
    command, job = ["generate", "--requests", requests_file, "--json", "--deadline", "60"], secrets.token_hex()
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        "--no-python",
    ]
    outputs = [subprocess.check_output([*before, *MPKC, *command, folder], text=True) for before in ([], torchrun)]
    mpi = "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "PMIX_NAMESPACE"
    first, second = map(outcome, [start_rank(folder, rank, *command, launcher=mpi, job=job) for rank in (0, 1)])
    assert (first[:2], second[:2], outputs[1]) == ((0, outputs[0]), (0, ""), outputs[0])
    assert is_greedy(decoder, [1, 2, 3], json.loads(outputs[0])["tokens"])


def test_a_c_program_starts_the_ranks_with_an_id(decoder, folder, tmp_path):
    source, program = Path(__file__).parents[1] / "native/ranks_client.c", tmp_path / "client"
    subprocess.run(
        ["cc", "-Wall", "-Werror", source, f"-I{folder}/include", folder / "libmodel.so", "-o", program], check=True
    )
    tokens = list(map(int, subprocess.check_output([program, folder]).split()))
    assert len(tokens) == 5
    assert is_greedy(decoder, [1, 2, 3], tokens)


def test_verify_and_bench(decoder_file, folder):
    assert "FAIL" not in subprocess.check_output([*MPKC, "verify", folder, decoder_file], text=True)
    with pytest.raises(InputError, match="start the ranks yourself"):
        mpkc.load(folder, weights={"norm.weight": torch.ones(48)})
    assert "ranks    2" in succeed("inspect", folder)
    assert json.loads(succeed("bench", folder, "--alone", "--context", 4, "--json"))["ms_per_step"] > 0


def lose_a_rank(folder, how, is_busy):
    with mpkc.load(folder, deadline=4, steps_a_launch=1000) as model:
        (process,) = model._followers.processes
        stream = model.stream([1, 2], 150 if is_busy else 1, ignore_eos=True)
        next(stream)
        process.send_signal(how)
        for attempt in (lambda: [*stream, *model.stream([3], 9)]), lambda: model.run({"input_ids": [[1]]}):
            with pytest.raises(RankError, match="rank 1 has ended" if how == signal.SIGKILL else "4000 ms|deadline"):
                attempt()
    assert process.returncode == -signal.SIGKILL


@pytest.mark.parametrize(("how", "is_busy"), [(signal.SIGKILL, True), (signal.SIGKILL, False), (signal.SIGSTOP, False)])
def test_rank_0_stops_when_another_dies_or_freezes(how, is_busy, folder, as_rank_0):
    as_rank_0(lose_a_rank, folder, how, is_busy)


def test_the_others_stop_when_rank_0_dies(folder, requests_file):
    job, script = (
        secrets.token_hex(),
        "import mpkc, os, sys; s = mpkc.load(sys.argv[1]).stream([1], 150); next(s); os._exit(9)",
    )
    follower = start_rank(folder, 1, "generate", "--requests", requests_file, job=job)
    environment = os.environ | {"RANK": "0", "WORLD_SIZE": "2", "MASTER_PORT": job}
    subprocess.run([sys.executable, "-P", "-c", script, folder], env=environment, check=False)
    assert outcome(follower) == (1, "", "Error: rank 0 has ended\n")


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_never_starts_is_named(rank, folder):
    with pytest.raises(RankError, match=f"rank {1 - rank} .*didn't start within the deadline of 200 ms"):
        mpkc.load(folder, group=secrets.token_hex(), rank=rank, deadline=0.2)


@pytest.mark.parametrize("fault", ["another artifact", "doesn't match its checksum"])
def test_a_rank_with_another_artifact_stops_all(fault, decoder_file, folder, compile_model, requests_file, tmp_path):
    other = shutil.copytree(folder, tmp_path / "other")
    if fault == "another artifact":
        compile_model(decoder_file, other, tp=2, prefill_rows=256, **OPTIONS | {"max_context": 159})
    else:
        whole = (other / "weights.safetensors").read_bytes()
        (other / "weights.safetensors").write_bytes(whole[:-2] + bytes([whole[-2] ^ 1, whole[-1]]))
    job = secrets.token_hex()
    ranks = [
        start_rank(rank_folder, rank, "generate", "--requests", requests_file, job=job)
        for rank, rank_folder in enumerate([folder, other])
    ]
    for status, output, errors in map(outcome, ranks):
        assert (status, output) == (1, "")
        assert fault in errors


def test_a_launcher_with_another_number_of_processes_is_refused(folder, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(InputError, match="--tp 2, and WORLD_SIZE says 4"):
        mpkc.load(folder)
