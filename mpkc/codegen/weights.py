"""Writes weights.safetensors, in the model's own names and shapes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from mpkc import _runtime
from mpkc.artifact.summary import texts_at
from mpkc.errors import UnsupportedError
from mpkc.ir.graph import Graph
from mpkc.ir.values import Weight
from mpkc.support.safetensors_io import DTYPES, make_header

STORED_TYPES = {"bf16": DTYPES["BF16"], "fp16": DTYPES["F16"], "fp32": DTYPES["F32"]}
CHUNK_ELEMENTS = 1 << 23


@dataclass(frozen=True)
class Placement:
    """A weight has a place in the file, or a distribution from which it is filled at load."""

    dtype: str
    file_offset: int = 0
    checksum: int = 0
    mean: float = 0
    deviation: float = 0


def write_weights(path: Path, graphs: Sequence[Graph], dtype: str, random: bool) -> dict[Weight, Placement]:
    norm_weights = {vector for graph in graphs for operator in graph.operators for vector in operator.gains()}
    constants = list(dict.fromkeys(constant for graph in graphs for constant in graph.constants()))
    tables = {piece.weight for constant in constants if constant.kind == "table" for piece in constant.pieces}
    placements = {}
    for constant in constants:
        is_matrix = min(constant.rows, constant.columns) > 1 or constant.kind == "matrix"
        for piece in constant.pieces:
            deviation = (piece.slice or constant).columns ** -0.5 if is_matrix else 0.1
            element = constant.element if constant.borrowed else "fp32" if piece.weight in tables else dtype
            placements[piece.weight] = Placement(element, mean=float(constant in norm_weights), deviation=deviation)
    stored = [weight for weight in placements if (weight.derived or not random) and not weight.borrowed]
    # Writing the wider type first keeps every tensor aligned.
    stored.sort(key=lambda weight: placements[weight].dtype != "fp32")
    with path.open("wb") as file:
        file.write(make_header({w.name: (STORED_TYPES[placements[w].dtype], w.shape) for w in stored}))
        for weight in stored:
            element, offset = placements[weight].dtype, file.tell()
            placements[weight] = Placement(element, offset, _copy(weight, STORED_TYPES[element], file))
    return placements


def reuse_weights(path: Path, graphs: Sequence[Graph], folder: Path) -> dict[Weight, Placement]:
    """Links to the file of another build of the same graphs."""
    path.symlink_to((folder / path.name).absolute())
    blob = _runtime.read_blob(str(folder / "graph.bin"))
    dtypes = {number: name for name, number in _runtime.ELEMENTS.items()}
    records = blob["weights"][["element", "file_offset", "checksum", "mean", "deviation"]].tolist()
    placements = (Placement(dtypes[element], *rest) for element, *rest in records)
    named = dict(zip(texts_at(blob, blob["weights"]["name"]), placements, strict=True))
    return {weight: named[weight.name] for graph in graphs for weight in graph.weights()}


def _copy(weight: Weight, dtype: np.dtype[Any], file: BinaryIO) -> int:
    """Appends the weight to the file, and returns its checksum."""
    values = weight.read().reshape(-1)
    checksum = 0
    for first in range(0, len(values), CHUNK_ELEMENTS):
        chunk = values[first : first + CHUNK_ELEMENTS]
        with np.errstate(over="ignore"):
            converted = np.ascontiguousarray(chunk, dtype)
        if chunk.dtype != dtype and (np.isinf(converted) & np.isfinite(chunk)).any():
            wider = "bf16" if dtype == np.float16 else "fp32"
            remedy = "" if dtype == np.float32 else f"; try --dtype {wider}"
            raise UnsupportedError(f"the weight '{weight.name}' overflows {dtype.name}{remedy}")
        data = converted.view(np.uint8)
        checksum += _runtime.checksum(data, first * dtype.itemsize)
        file.write(data.data)
    return checksum % 2**64
