"""Times `mpkc compile` with random weights, each case in a new process. It needs no GPU; pin it to two cores."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SHAPES = Path(__file__).parent / "shapes"
# Each case has its options, and says whether it follows an equal compile, which has filled the caches.
CASES = {
    "first": ([], False),
    "second": ([], True),
    "no-build": (["--no-build"], False),
    "long-context": (["--no-build", "--max-context", "131072"], False),
}


def measure(model: str, options: list[str], folder: str) -> tuple[float, float]:
    """Returns the seconds, and the peak memory in MB of the compiler's largest process."""
    command = [sys.executable, "-P", "-m", "mpkc", "compile", model, "-o", f"{folder}/out", "--arch", "sm_90a"]
    start = time.monotonic()
    process = subprocess.Popen(
        [*command, "--random-weights", *options], env=os.environ | {"MPKC_CACHE": folder}, stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("the compile failed")
    return time.monotonic() - start, usage.ru_maxrss / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=str(SHAPES / "qwen3-8b"), help="a folder with a config.json")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()
    for case in arguments.cases:
        options, is_repeat = CASES[case]
        with tempfile.TemporaryDirectory() as folder:
            for _ in range(1 + is_repeat):
                seconds, megabytes = measure(arguments.model, options, folder)
        print(f"{case}: {seconds:.1f} s, {megabytes:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
