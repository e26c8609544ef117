"""Requests that come and go while the kernel runs."""

import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from models import TOLERANCE, is_greedy, random_tokens, worst_error

import mpkc
from mpkc import Request


def statistics_once(model, condition):
    """The limit only keeps a failure from hanging."""
    limit = time.monotonic() + 120
    while not condition(counts := model.statistics()):
        assert time.monotonic() < limit
        time.sleep(0.001)
    return counts


def when_idle(model):
    return statistics_once(model, lambda counts: not counts["is_running"])


def test_a_running_kernel_admits_and_cancels_and_then_exits(decoder, server_folder):
    # The delays keep a GPU from finishing first.
    ours = mpkc.load(server_folder, steps_a_launch=10_000, jitter_seed=1)
    long = ours.submit(Request([1, 2], 1000))
    next(iter(long))
    assert is_greedy(decoder, [3, 4, 5], ours.submit(Request([3, 4, 5], 4)).result())
    long.cancel()
    counts = when_idle(ours)
    assert (counts["launches"], counts["kv_positions_held"], long.finish_reason) == (1, 0, "cancelled")
    assert counts["steps"] < 1000


def test_a_busy_kernel_returns_after_its_steps(decoder, decoder_folder):
    ours = mpkc.load(decoder_folder, steps_a_launch=4)
    generation = ours.submit(Request([1], 10))
    assert when_idle(ours)["steps"] == 4
    tokens = generation.result()
    assert (len(tokens), ours.statistics()["launches"]) == (10, 3)
    assert is_greedy(decoder, [1], tokens)


def test_no_request_is_lost_as_the_kernel_goes_idle(decoder_folder):
    ours = mpkc.load(decoder_folder)
    expected = ours.generate([[7]], 1)

    def ask(seed):
        rng = random.Random(seed)
        return [time.sleep(rng.random() * 1e-4) or ours.generate([[7]], 1) for _ in range(40)]

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(ask, range(3))) == [[expected] * 40] * 3


def test_threads_generate_score_and_cancel_at_once(decoder, decoder_folder):
    ours = mpkc.load(decoder_folder, kv_positions=192, steps_a_launch=5, fill="nan")

    def use(job):
        kind, prompt = job
        if kind == 0:
            return (
                worst_error(ours.run({"input_ids": [prompt]})["logits"], decoder.logits([prompt])) < TOLERANCE["fp16"]
            )
        with ours.submit(Request(prompt, 8)) as generation:
            tokens = generation.result() if kind == 1 else [next(iter(generation))]
        return is_greedy(decoder, prompt, tokens)

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(use, [(i % 3, random_tokens(1 + 2 * i)) for i in range(30)]))
    ours.generate([[1]], 1)
    assert when_idle(ours)["kv_positions_held"] == 0


def test_another_thread_cancels_a_request_that_is_awaited(server_folder):
    ours = mpkc.load(server_folder, jitter_seed=1)
    generations = [ours.submit(Request([1], 1000)) for _ in range(17)]
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(generations[-1].result)
        generations[-1].cancel()
        assert waiting.result() == []


CALLS = {
    "generate": lambda model: model.generate([[1]] * 400, 1100),
    "run": lambda model: model.run({"input_ids": np.ones((400, 1100), int)}),
}


@pytest.mark.parametrize("name", CALLS)
def test_ctrl_c_stops_a_call_and_its_kernel(name, decoder, server_folder):
    ours = mpkc.load(server_folder, steps_a_launch=100_000, jitter_seed=1)

    def press():
        # This also shows that the call doesn't hold the GIL.
        statistics_once(ours, lambda counts: counts["steps"])
        os.kill(os.getpid(), signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
        pool.submit(press)
        CALLS[name](ours)
    signal.signal(signal.SIGINT, before)
    assert when_idle(ours)["rows"] < 400 * 1100 / 2
    assert is_greedy(decoder, [1, 2], ours.generate([[1, 2]], 3)[0])
