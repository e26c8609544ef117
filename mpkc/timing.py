"""Measures real generation by the wall clock."""

import statistics
import time
from typing import Any

import numpy as np

from mpkc.errors import InputError
from mpkc.model import Model
from mpkc.summary import summarise


def time_generation(model: Model, batch: int, context: int, steps: int, repeats: int) -> dict[str, Any]:
    """Each repeat feeds random prompts, then times `steps` steps whose contexts centre on `context`."""
    if not model.is_decoder:
        raise InputError("bench times generation, and the model is not a decoder")
    if not 1 <= batch <= model.max_batch:
        raise InputError(f"--batch must be from 1 to {model.max_batch}, the model's --max-batch")
    if not 2 <= context <= model.max_context:
        raise InputError(f"--context must be from 2 to {model.max_context}, the model's --max-context")
    steps = min(steps, context - 1)
    length = min(context - steps // 2, model.max_context - steps)
    prompts = np.random.default_rng(0).integers(model.vocabulary, size=(batch, length)).tolist()
    _warm_up, *times = (_time_once(model, prompts, steps) for _ in range(repeats + 1))
    median = statistics.median(times)
    summary = summarise(model.folder / "graph.bin")
    mean_context = length + (steps + 1) / 2
    step_bytes = summary["weight_bytes_a_step"] + batch * mean_context * summary["kv_bytes_a_position"]
    return {
        "ms_per_step": median * 1e3,
        "ms_fastest": min(times) * 1e3,
        "ms_slowest": max(times) * 1e3,
        "tokens_per_second": batch / median,
        "gigabytes_per_second": step_bytes / median / 1e9,
        "batch": batch,
        "context": mean_context,
        "steps": steps,
        "repeats": repeats,
        "device": model.device_name,
    }


def _time_once(model: Model, prompts: list[list[int]], steps: int) -> float:
    """Seconds a step, from the launch until the host holds the tokens."""
    handle = model._handle
    numbers = [handle.submit(prompt, steps + 1, [], True) for prompt in prompts]
    handle.advance(len(prompts[0]))
    start = time.perf_counter()
    handle.advance(steps)
    for number in numbers:
        while not handle.poll(number)[1]:
            pass
    return (time.perf_counter() - start) / steps
