"""Prints the table of docs/performance.md that switches each technique off: milliseconds a step at batch 1."""

from pathlib import Path
from typing import Any

from artifacts import NAMES, artifact, make_parser, parse_for_gpu, print_heading, print_row

import mpkc
from mpkc.tools.bench import time_generation

MODELS = [NAMES[0], NAMES[1], NAMES[3]]
# A case gives the compile options, and whether loads run ahead. The last two need counters, so they turn polling off.
CASES: dict[str, tuple[dict[str, Any], bool]] = {
    "Nothing": ({}, True),
    "Packing": ({"weights": "plain"}, True),
    "Data polling": ({"hand_over": "tile"}, True),
    "Polling, and fine-grained events": ({"hand_over": "operator"}, True),
    "Polling, and run-ahead loading": ({"hand_over": "tile"}, False),
}


def milliseconds(folder: Path, run_ahead: bool) -> str:
    with mpkc.load(folder, run_ahead=run_ahead) as model:
        return f"{time_generation(model, 1, 128, steps=64, repeats=5)['ms_per_step']:.3f}"


def main() -> None:
    options = parse_for_gpu(make_parser(__doc__, MODELS))
    print_heading("Switched off", *options.models)
    for title, (compile_options, run_ahead) in CASES.items():
        folders = [artifact(name, options.compiled, **compile_options) for name in options.models]
        print_row(title, *(milliseconds(folder, run_ahead) for folder in folders))


if __name__ == "__main__":
    main()
