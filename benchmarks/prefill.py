"""Prints the prefill table of docs/performance.md: a prompt's time to its first token, beside tuned PyTorch."""

from pathlib import Path
from typing import Any

import torch
from artifacts import SHAPES, SMALLEST_AND_LARGEST, artifact, make_parser, parse_for_gpu, print_heading, print_row
from torch_baseline import milliseconds_a_step

import mpkc
from mpkc.tools.bench import time_prefill


def measure(folder: Path, context: int) -> dict[str, Any]:
    with mpkc.load(folder) as model:
        return time_prefill(model, 1, context, repeats=9)


def main() -> None:
    parser = make_parser(__doc__, SMALLEST_AND_LARGEST)
    parser.add_argument("--context", type=int, default=2048)
    options = parse_for_gpu(parser)
    print_heading("Model", "Tokens", "mpkc, ms", "Its range", "Plain", "Tuned PyTorch, ms", "Times PyTorch's")
    for name in options.models:
        ours, plain = (
            measure(artifact(name, options.compiled, weights=weights), options.context) for weights in (None, "plain")
        )
        theirs = milliseconds_a_step(SHAPES / name, 1, options.context, new=options.context)
        torch.cuda.empty_cache()
        print_row(
            name,
            options.context,
            f"{ours['ms_per_step']:.2f}",
            f"{ours['ms_fastest']:.2f} to {ours['ms_slowest']:.2f}",
            f"{plain['ms_per_step']:.2f}",
            f"{theirs:.2f}",
            f"{ours['ms_per_step'] / theirs:.2f}",
        )


if __name__ == "__main__":
    main()
