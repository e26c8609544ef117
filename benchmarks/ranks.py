"""Prints the ranks table of docs/performance.md. A split is timed whole if there are GPUs enough, and else estimated.

With --compare it checks the logits of two ranks against those of one instead, for which one GPU will do.
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from artifacts import MAX_CONTEXT, NAMES, artifact, config_of, make_parser, parse_for_gpu, print_heading, print_row

import mpkc

CASES = [(1, 128), (16, 1024)]  # A case is a batch and a context.
SPLITS = [(2, None), (4, None), (8, None), (8, "operator")]  # These are values of --tp and --hand-over.
# A signal's extra latency between GPUs and NVLink 4's rate in one direction are assumed, not measured.
SIGNAL_SECONDS, BYTES_A_SECOND = 3e-6, 450e9
OTHER_SIGNALS = 3  # A step also signals its plan, its best tokens and its end.
MAX_DISTANCE = 0.03  # This is twice the error of these models in bf16 against float32.


def split(name: str, compiled: Path | None, ranks: int, events: str | None = None) -> Path:
    return artifact(name, compiled, tp=ranks, hand_over=events, prefill_rows=128)


def milliseconds(folder: Path, batch: int, context: int, *flags: str) -> float:
    """NVSHMEM starts only once in a process, so each measurement gets a new process."""
    options = f"--batch {batch} --context {context} --kv-positions {4 * MAX_CONTEXT} --deadline 60 --json"
    output = subprocess.check_output([sys.executable, "-P", "-m", "mpkc", "bench", folder, *options.split(), *flags])
    return float(json.loads(output)["ms_per_step"])


def exchange_milliseconds(name: str, ranks: int, batch: int) -> float:
    config = config_of(name)
    count, sent = 2 * config["num_hidden_layers"], (ranks - 1) * batch * config["hidden_size"] * 2
    return float(((count + OTHER_SIGNALS) * SIGNAL_SECONDS + count * sent / BYTES_A_SECOND) * 1e3)


def time_splits(name: str, compiled: Path | None) -> None:
    for ranks, events in SPLITS:
        folder = split(name, compiled, ranks, events)
        for batch, context in CASES:
            alone = milliseconds(folder, batch, context, "--alone")
            estimate = alone + exchange_milliseconds(name, ranks, batch)
            whole = f"{milliseconds(folder, batch, context):.3f}" if torch.cuda.device_count() >= ranks else "no GPUs"
            print_row(name, ranks, events or "data", batch, context, f"{alone:.3f}", f"{estimate:.2f}", whole)


def compare(name: str, compiled: Path | None) -> bool:
    """Random weights follow from their names, so both builds have the same."""
    random, vocabulary = np.random.default_rng(0), config_of(name)["vocab_size"]
    batches = {
        "decode": random.integers(vocabulary, size=(4, 4)),
        "prefill": random.integers(vocabulary, size=(2, 150)),
    }
    results = []
    for folder in (artifact(name, compiled), split(name, compiled, 2)):
        with mpkc.load(folder, kv_positions=MAX_CONTEXT, deadline=60) as model:
            results.append([model.run({"input_ids": tokens})["logits"] for tokens in batches.values()])
    distances = [
        np.linalg.norm(two - one, axis=-1) / np.linalg.norm(one, axis=-1) for one, two in zip(*results, strict=True)
    ]
    for steps, distance in zip(batches, distances, strict=True):
        print_row(name, steps, f"{distance.mean():.4f}, {distance.max():.4f}")
    return all(distance.max() < MAX_DISTANCE for distance in distances)


def main() -> int:
    parser = make_parser(__doc__, NAMES[-1:])
    parser.add_argument("--compare", action="store_true")
    options = parse_for_gpu(parser)
    if options.compare:
        if len(options.models) > 1:
            parser.error("--compare takes one model, because NVSHMEM starts once in a process")
        print_heading("Model", "Steps", "Two ranks against one: mean, worst")
        return 0 if compare(options.models[0], options.compiled) else 1
    print_heading("Model", "Ranks", "Hand-over", "Batch", "Context", "One rank alone, ms", "Estimate", "All ranks")
    for name in options.models:
        time_splits(name, options.compiled)
    return 0


if __name__ == "__main__":
    sys.exit(main())
