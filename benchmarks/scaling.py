"""Prints the scaling table of docs/performance.md: what a compile takes as a model gets more layers. Needs no GPU."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

from artifacts import NAMES, config_of, make_parser, print_heading, print_row


def measure(name: str, layers: int) -> tuple[float, int]:
    """Returns the seconds and the peak bytes. nvcc is left out, because equal layers share their code."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config_of(name, layers)))
        options = ["-o", f"{folder}/out", "--arch=sm_90a", "--random-weights", "--no-build", "--tuning=none"]
        start = time.perf_counter()
        child = os.posix_spawn(sys.executable, [sys.executable, "-Pm", "mpkc", "compile", folder, *options], os.environ)
        _, status, usage = os.wait4(child, 0)
        if status:
            sys.exit(f"the compile of {layers} layers failed")
        return time.perf_counter() - start, usage.ru_maxrss * 1024


def main() -> None:
    parser = make_parser(__doc__, NAMES[-1:])
    parser.add_argument("--layers", nargs="+", type=int, default=[8, 20, 40, 80])
    options = parser.parse_args()
    print_heading("Model", "Layers", "Seconds", "Peak memory, GB")
    for name in options.models:
        for layers in options.layers:
            seconds, peak = measure(name, layers)
            print_row(name, layers, f"{seconds:.0f}", f"{peak / 1e9:.2f}")


if __name__ == "__main__":
    main()
