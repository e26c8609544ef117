"""The published model shapes in shapes/, compiled with random weights."""

import argparse
from pathlib import Path

import mpkc

SHAPES = Path(__file__).parent / "shapes"
NAMES = ["qwen3-0.6b", "llama-3.2-1b", "qwen3-1.7b", "qwen3-8b"]


def make_parser(description: str | None, default: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--models", nargs="+", choices=NAMES, default=default)
    parser.add_argument("--compiled", type=Path, metavar="DIR", help="use DIR/MODEL as it is, instead of compiling")
    return parser


def artifact(name: str, compiled: Path | None) -> Path:
    return compiled / name if compiled else mpkc.compile(SHAPES / name, Path("build", name), random_weights=True)
