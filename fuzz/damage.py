"""Damages JSON documents, and counts how the compiler takes the models that hold them."""

import argparse
import copy
import json
import logging
import random
import resource
import shutil
import signal
import sys
import tempfile
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from mpkc.errors import InternalError, MpkcError

MAX_SECONDS = 60
MAX_BYTES = 4 << 30
ODD_VALUES = [None, True, 0, 1, -1, 2, 3, 2**31, 2**63, -(2**63), 10**30, 0.5, float("nan"), "", "../x", "\0", "\ud800"]


class TooSlow(BaseException):
    """No handler of mpkc's may catch it."""


def _places(value: Any) -> Iterator[tuple[Any, Any]]:
    """Yields each container with each of its keys, but for the notes that only PyTorch reads."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        if key not in ("metadata", "module_call_graph"):
            yield value, key
            yield from _places(value[key])


def _mutate(document: Any, rng: random.Random) -> None:
    found = list(_places(document))
    if not found:
        return
    parent, key = rng.choice(found)
    old, choice = parent[key], rng.random()
    if choice < 0.1:
        del parent[key]
    elif choice < 0.15 and isinstance(parent, list):
        parent.insert(key, copy.deepcopy(old))
    elif choice < 0.6:
        parent[key] = copy.deepcopy(rng.choice([other[other_key] for other, other_key in found if other_key == key]))
    elif choice < 0.75 and type(old) is int:
        parent[key] = old + rng.choice([-2, -1, 1, 2])
    else:
        parent[key] = rng.choice([*ODD_VALUES, [], {}])


def damage(document: Any, rng: random.Random) -> None:
    for _ in range(rng.choice([1, 1, 2, 4])):
        _mutate(document, rng)


def make_parser(description: str | None, models: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("models", nargs="+", type=Path, help=models)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=Path, default=Path("build/fuzz"), help="gets a model for each kind of fault")
    return parser


def _interrupt(*_: object) -> None:
    raise TooSlow


def _outcome(compile_model: Callable[[Path], object], folder: Path) -> str:
    """Returns "compiled", "refused", or a fault and its place."""
    signal.alarm(MAX_SECONDS)
    try:
        compile_model(folder)
    except (Exception, TooSlow) as error:
        if isinstance(error, MpkcError) and not isinstance(error, InternalError):
            return "refused"
        frame = [frame for frame in traceback.extract_tb(error.__traceback__) if "/mpkc/" in frame.filename][-1]
        return f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
    finally:
        signal.alarm(0)
    return "compiled"


def fuzz(
    options: argparse.Namespace,
    write_damaged: Callable[[Path, Path, random.Random], None],
    compile_model: Callable[[Path], object],
) -> None:
    """Each run writes a damaged model into a new folder, and compiles that. It exits with 1 if any met a fault."""
    signal.signal(signal.SIGALRM, _interrupt)
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    logging.disable()
    counts: Counter[str] = Counter()
    for seed in range(options.seed, options.seed + options.runs):
        rng = random.Random(seed)
        with tempfile.TemporaryDirectory() as scratch:
            write_damaged(rng.choice(options.models), Path(scratch), rng)
            counts[result := _outcome(compile_model, Path(scratch))] += 1
            if result not in ("compiled", "refused") and counts[result] == 1:
                kept = shutil.copytree(scratch, options.faults / str(seed), dirs_exist_ok=True)
                print(f"{kept}: {result}", flush=True)
    print(json.dumps(counts))
    sys.exit(bool(counts.keys() - {"compiled", "refused"}))
