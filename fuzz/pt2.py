"""Compiles damaged copies of .pt2 files, and keeps those that end in anything but a result or an error of mpkc's own.

A zip's checksums catch changed bytes, so it changes the JSON inside and packs the file again.
"""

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
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mpkc
from mpkc.errors import InternalError, MpkcError
from mpkc.frontend import import_model

MAX_SECONDS = 20
MAX_BYTES = 4 << 30
ODD_VALUES = [None, True, 0, 1, -1, 2, 3, 2**31, 2**63, -(2**63), 10**30, 0.5, float("nan"), "", "../x", "\0", "\ud800"]


class TooSlow(BaseException):
    """No handler of mpkc's may catch it."""


def places(value: Any) -> Iterator[tuple[Any, Any]]:
    """Each container with each of its keys, but for the notes that only PyTorch reads."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        if key not in ("metadata", "module_call_graph"):
            yield value, key
            yield from places(value[key])


def mutate(document: Any, rng: random.Random) -> None:
    found = list(places(document))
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


def write_damaged(source: Path, target: Path, rng: random.Random) -> None:
    with zipfile.ZipFile(source) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    names = [name for name in members if name.endswith(".json")]
    (name,) = rng.choices(names, [len(members[member]) ** 0.5 for member in names])
    document = json.loads(members[name])
    for _ in range(rng.choice([1, 1, 2, 4])):
        mutate(document, rng)
    with zipfile.ZipFile(target, "w") as archive:
        for member, data in members.items():
            archive.writestr(member, json.dumps(document) if member == name else data)


def outcome(model: Path, output: Path, max_context: int | None, seen: set[str]) -> str:
    """Either "compiled", "refused", or a fault and its place. A graph that it has `seen` is only imported."""
    signal.alarm(MAX_SECONDS)
    try:
        if (graph := str(import_model(str(model), max_context, {}, {}, False, "fp16").graph)) not in seen:
            seen.add(graph)
            mpkc.compile(model, output, arch="host", dtype="fp16", max_batch=1, max_context=max_context, build=False)
    except (Exception, TooSlow) as error:
        if isinstance(error, MpkcError) and not isinstance(error, InternalError):
            return "refused"
        frame = [frame for frame in traceback.extract_tb(error.__traceback__) if "/mpkc/" in frame.filename][-1]
        return f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
    finally:
        signal.alarm(0)
    return "compiled"


def interrupt(*_: object) -> None:
    raise TooSlow


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="small .pt2 files")
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--max-context", type=int, help="for decoders; a short one is faster")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=Path, default=Path("build/fuzz"), help="gets a file for each kind of fault")
    options = parser.parse_args()
    signal.signal(signal.SIGALRM, interrupt)
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    logging.disable()
    counts: Counter[str] = Counter()
    seen: set[str] = set()
    with tempfile.TemporaryDirectory() as scratch:
        damaged = Path(scratch, "damaged.pt2")
        for seed in range(options.seed, options.seed + options.runs):
            rng = random.Random(seed)
            write_damaged(rng.choice(options.models), damaged, rng)
            counts[result := outcome(damaged, Path(scratch, "out"), options.max_context, seen)] += 1
            if result not in ("compiled", "refused") and counts[result] == 1:
                options.faults.mkdir(parents=True, exist_ok=True)
                print(f"{shutil.copyfile(damaged, options.faults / f'{seed}.pt2')}: {result}", flush=True)
    print(json.dumps(counts))
    sys.exit(bool(counts.keys() - {"compiled", "refused"}))


if __name__ == "__main__":
    main()
