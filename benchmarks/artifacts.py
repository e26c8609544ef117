"""The published model shapes in shapes/, compiled with random weights."""

import argparse
from pathlib import Path

import torch

import mpkc
from mpkc.target import Launch

SHAPES = Path(__file__).parent / "shapes"
NAMES = ["qwen3-0.6b", "llama-3.2-1b", "qwen3-1.7b", "qwen3-8b"]
SMALLEST_AND_LARGEST = [NAMES[0], NAMES[-1]]
MAX_CONTEXT = 8448  # holds the steps that are timed around 8,192


def make_parser(description: str | None, default: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--models", nargs="+", choices=NAMES, default=default)
    parser.add_argument("--compiled", type=Path, metavar="DIR", help="use DIR/MODEL as it is, instead of compiling")
    return parser


def parse_for_gpu(parser: argparse.ArgumentParser) -> argparse.Namespace:
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("it needs a GPU, and a CUDA build of PyTorch")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    return options


def artifact(name: str, compiled: Path | None, launch: Launch = "aot") -> Path:
    folder = (compiled or Path("build")) / (name if launch == "aot" else f"{name}-{launch}")
    if compiled:
        return folder
    return mpkc.compile(SHAPES / name, folder, random_weights=True, max_context=MAX_CONTEXT, launch=launch)


def print_heading(*columns: str) -> None:
    print_row(*columns)
    print("|---" * len(columns) + "|")


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
