"""Long use, and a GPU that is shared. A GPU gets far more of it than the emulator."""

import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from commands import output_of
from models import TOLERANCE, is_greedy, random_tokens, run_plain, save_pt2, sequential, worst_error
from torch import nn

import mpkc
from mpkc import Request

BUSY_PROCESS = """
import sys, mpkc
model = mpkc.load(sys.argv[1])
print(flush=True)
while True:
    model.generate([[1, 2, 3]] * 4, 60)
"""
EVERY_KIND_OF_STEP = """
import sys, mpkc
model = mpkc.load(sys.argv[1], deadline=200)
for prompts in ([[1]], [[1], [2]], [[3]] * 3, [[4]] * 7, [[5]] * 16, [[6] * 300, [7] * 20]):
    model.generate(prompts, 2)
    model.generate(prompts, 2, temperature=1, top_k=20, top_p=0.9, seed=1)
"""


def test_random_requests_and_cancels_leak_no_page(arch, decoder, server_folder):
    count, longest, most_open = (50, 70, 24) if arch == "host" else (10_000, 400, 48)
    model, rng = mpkc.load(server_folder, kv_positions=1280, fill="nan"), random.Random(0)
    running, finished, cancelled = [], [], 0
    while count or running:
        while count and len(running) < most_open:
            prompt = random_tokens(rng.choice([1, 2, rng.randint(1, longest)]))
            # A run of long ones outgrows the cache.
            most_new = longest if arch != "host" and count % 250 < 24 else longest // 10
            request = Request(prompt, rng.randint(1, most_new), temperature=rng.choice([0, 0, 1]), seed=count)
            cancels_after = rng.randrange(request.max_new_tokens) if rng.random() < 0.3 else None
            running.append((request, model.submit(request), cancels_after))
            count -= 1
        for request, generation, cancels_after in running:
            generation.poll()
            if cancels_after is not None and len(generation.tokens) >= cancels_after:
                cancelled += not generation.finish_reason
                generation.cancel()
            elif generation.finish_reason:
                assert (generation.finish_reason, len(generation.tokens)) == ("length", request.max_new_tokens)
                finished += [] if request.temperature else [(request.tokens, generation.tokens)]
        running = [entry for entry in running if not entry[1].finish_reason]
        for _, generation, _ in running[:1]:
            next(iter(generation), None)

    assert cancelled and (arch == "host" or model.statistics()["preemptions"])
    assert all(is_greedy(decoder, *pair) for pair in rng.sample(finished, min(len(finished), 300)))
    model.generate([[1]], 1)
    assert model.statistics()["kv_positions_held"] == 0


@pytest.mark.parametrize("steps_before", [2**32 - 3, 2**31 - 3])
def test_a_decoders_counters_wrap_around(steps_before, server_folder):
    def results(**options):
        model = mpkc.load(server_folder, steps_a_launch=2, step_rows=128, **options)
        return [model.generate(prompts, 6) for prompts in ([[4] * 600], [[1], [2], [3]])]

    assert results(steps_before=steps_before) == results()


def test_a_plain_graphs_counters_wrap_around(compile_model, tmp_path):
    model = sequential(nn.Linear(10, 400), nn.GELU(), nn.Linear(400, 50))
    folder = compile_model(save_pt2(model, tmp_path), tmp_path / "out", launch="jit", dtype="fp16", max_batch=1)
    ours = mpkc.load(folder, steps_before=2**32 - 3, jitter_seed=1)
    for x in torch.randn(3, 2, 10):
        assert worst_error(run_plain(ours, x), model(x)) < TOLERANCE["fp16"]


def test_results_stay_right_while_another_process_uses_the_gpu(arch, decoder, server_folder):
    if arch == "host":
        pytest.skip("emulators share nothing")
    model, prompts = mpkc.load(server_folder), [random_tokens(length) for length in (1, 30, 500)]
    alone = model.generate(prompts, 100)
    with subprocess.Popen([sys.executable, "-P", "-c", BUSY_PROCESS, server_folder], stdout=subprocess.PIPE) as other:
        try:
            assert other.stdout.readline()
            assert all(model.generate(prompts, 100) == alone for _ in range(10))
            assert other.poll() is None
        finally:
            other.kill()
    assert all(is_greedy(decoder, *pair) for pair in zip(prompts, alone, strict=True))


@pytest.mark.parametrize("tool", ["memcheck", "synccheck"])
def test_compute_sanitizer_finds_nothing(tool, arch, server_folder, tmp_path):
    if arch == "host" or not shutil.which("compute-sanitizer"):
        pytest.skip("needs a GPU, and compute-sanitizer")
    client, source = tmp_path / "client", Path(__file__).parents[1] / "native/cpp_client.cpp"
    output_of("c++", "-pthread", source, f"-I{server_folder}/include", server_folder / "libmodel.so", "-o", client)
    for program in ([client], [sys.executable, "-P", "-c", EVERY_KIND_OF_STEP]):
        command = ["compute-sanitizer", "--tool", tool, *program, server_folder]
        done = subprocess.run(command, capture_output=True, text=True)
        if "Device not supported" in done.stdout:
            pytest.skip("compute-sanitizer can't reach this GPU")
        assert (done.returncode, "ERROR SUMMARY: 0 errors" in done.stdout) == (0, True), done.stdout + done.stderr
