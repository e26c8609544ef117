"""Compiles damaged copies of .pt2 files, and keeps those that end in anything but a result or an error of mpkc's own.

A zip's checksums catch changed bytes, so it changes the JSON inside and packs the file again.
"""

import json
import random
import zipfile
from pathlib import Path

from damage import damage, fuzz, make_parser

import mpkc
from mpkc.frontend import import_model


def write_damaged(source: Path, folder: Path, rng: random.Random) -> None:
    with zipfile.ZipFile(source) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    names = [name for name in members if name.endswith(".json")]
    (name,) = rng.choices(names, [len(members[member]) ** 0.5 for member in names])
    document = json.loads(members[name])
    damage(document, rng)
    with zipfile.ZipFile(folder / "model.pt2", "w") as archive:
        for member, data in members.items():
            archive.writestr(member, json.dumps(document) if member == name else data)


def main() -> None:
    parser = make_parser(__doc__, "small .pt2 files")
    parser.add_argument("--max-context", type=int, help="for decoders; a short one is faster")
    options = parser.parse_args()
    seen: set[str] = set()

    def compile_model(folder: Path) -> None:
        """A graph that has been seen before is only imported."""
        model, context = folder / "model.pt2", options.max_context
        if (graph := str(import_model(str(model), context, {}, {}, False, "fp16").graph)) not in seen:
            seen.add(graph)
            mpkc.compile(
                model, folder / "out", arch="host", dtype="fp16", max_batch=1, max_context=context, build=False
            )

    fuzz(options, write_damaged, compile_model)


if __name__ == "__main__":
    main()
