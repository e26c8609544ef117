"""Samples 100,000 steps at batch 1, twice, and fails unless the tokens are the same."""

import sys
from pathlib import Path

from artifacts import NAMES, artifact, make_parser, parse_for_gpu

import mpkc

REQUESTS, STEPS = 100, 1000


def tokens_of(folder: Path) -> list[int]:
    """Random weights give flat distributions, so a logit that changes soon changes a sampled token."""
    with mpkc.load(folder) as model:
        runs = (
            model.stream([number], STEPS, temperature=1.0, seed=number, ignore_eos=True) for number in range(REQUESTS)
        )
        return [token for run in runs for token in run]


def main() -> int:
    options, passed = parse_for_gpu(make_parser(__doc__, NAMES[:1])), True
    for name in options.models:
        folder = artifact(name, options.compiled)
        first, second = tokens_of(folder), tokens_of(folder)
        same = sum(a == b for a, b in zip(first, second, strict=True))
        print(f"{name}: {same:,} of {len(first):,} tokens are the same; {len(set(first)):,} different ones were drawn")
        passed &= same == REQUESTS * STEPS
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
