"""Prints the decoding table of docs/performance.md: mpkc beside tuned PyTorch, on this machine's GPU."""

from pathlib import Path
from typing import Any

import torch
from artifacts import (
    NAMES,
    SHAPES,
    SMALLEST_AND_LARGEST,
    artifact,
    make_parser,
    parse_for_gpu,
    print_heading,
    print_row,
)
from torch_baseline import milliseconds_a_step

import mpkc
from mpkc.tools.bench import time_generation

SIZES = {(1, 128): NAMES, (1, 4096): SMALLEST_AND_LARGEST, (16, 1024): SMALLEST_AND_LARGEST}


def measure(folder: Path, batch: int, context: int) -> dict[str, Any]:
    with mpkc.load(folder) as model:
        return time_generation(model, batch, context, steps=64, repeats=9)


def main() -> None:
    parser = make_parser(__doc__, NAMES)
    parser.add_argument("--batch", type=int, help="time one size in place of the table's; its default is 1")
    parser.add_argument("--context", type=int, help="likewise; its default is 128")
    options = parse_for_gpu(parser)
    sizes = {(options.batch or 1, options.context or 128): NAMES} if options.batch or options.context else SIZES
    folders = {
        name: [artifact(name, options.compiled, weights=weights) for weights in (None, "plain")]
        for name in options.models
    }
    print_heading(
        "Model", "Batch", "Context", "mpkc, ms", "Its range", "TB/s", "Plain", "TB/s", "Tuned PyTorch", "Speed-up"
    )
    for (batch, context), names in sizes.items():
        for name in filter(names.__contains__, folders):
            ours, plain = (measure(folder, batch, context) for folder in folders[name])
            theirs = milliseconds_a_step(SHAPES / name, batch, context)
            torch.cuda.empty_cache()
            print_row(
                name,
                batch,
                context,
                f"{ours['ms_per_step']:.3f}",
                f"{ours['ms_fastest']:.3f} to {ours['ms_slowest']:.3f}",
                f"{ours['gigabytes_per_second'] / 1e3:.2f}",
                f"{plain['ms_per_step']:.3f}",
                f"{plain['gigabytes_per_second'] / 1e3:.2f}",
                f"{theirs:.3f}",
                f"{theirs / ours['ms_per_step']:.2f}",
            )


if __name__ == "__main__":
    main()
