"""Prints the decoding table of docs/performance.md: mpkc beside tuned PyTorch, on this machine's GPU."""

import torch
from artifacts import NAMES, SHAPES, artifact, make_parser
from torch_baseline import milliseconds_a_step

import mpkc
from mpkc.timing import time_generation


def main() -> None:
    parser = make_parser(__doc__, NAMES)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--context", type=int, default=128)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("it needs a GPU, and a CUDA build of PyTorch")
    print(
        f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, batch {options.batch}, context {options.context}"
    )
    print(
        "| Model | mpkc, ms | Its range | Bandwidth, TB/s | Tuned PyTorch, ms | Speed-up |\n|---|---|---|---|---|---|"
    )
    for name in options.models:
        with mpkc.load(artifact(name, options.compiled)) as model:
            ours = time_generation(model, options.batch, options.context, steps=64, repeats=9)
        theirs = milliseconds_a_step(SHAPES / name, options.batch, options.context)
        torch.cuda.empty_cache()
        print(
            f"| {name} | {ours['ms_per_step']:.3f} | {ours['ms_fastest']:.3f} to {ours['ms_slowest']:.3f} "
            f"| {ours['gigabytes_per_second'] / 1e3:.2f} | {theirs:.3f} | {theirs / ours['ms_per_step']:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
