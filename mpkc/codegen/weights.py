"""Writes weights.safetensors, in the model's own names and shapes. A quantised weight is its rows, as bytes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from mpkc import _runtime
from mpkc.artifact.summary import texts_at
from mpkc.codegen.quantised_rows import checked_rows
from mpkc.errors import UnsupportedError
from mpkc.ir.graph import Graph
from mpkc.ir.values import FLOAT_ELEMENTS, Weight
from mpkc.support.arrays import Array
from mpkc.support.safetensors_io import DTYPES, make_header

STORED_TYPES = {"bf16": DTYPES["BF16"], "fp16": DTYPES["F16"], "fp32": DTYPES["F32"]}
CHUNK_ELEMENTS = 1 << 23


@dataclass(frozen=True)
class Placement:
    """A weight has a place in the file, or a distribution from which it is filled at load."""

    dtype: str  # A quantised weight has the type of its scales here.
    file_offset: int = 0
    checksum: int = 0
    mean: float = 0
    deviation: float = 0


def write_weights(path: Path, graphs: Sequence[Graph], dtype: str, random: bool) -> dict[Weight, Placement]:
    norm_weights = {vector for graph in graphs for operator in graph.operators for vector in operator.norm_weights()}
    constants = list(dict.fromkeys(constant for graph in graphs for constant in graph.constants()))
    tables = {piece.weight for constant in constants if constant.kind == "table" for piece in constant.pieces}
    placements = {}
    for constant in constants:
        is_matrix = min(constant.rows, constant.columns) > 1 or constant.kind == "matrix"
        for piece in constant.pieces:
            deviation = (piece.slice or constant).columns ** -0.5 if is_matrix else 0.1
            element = constant.element if constant.borrowed else "fp32" if piece.weight in tables else dtype
            element = FLOAT_ELEMENTS[coded.scale_dtype] if (coded := piece.weight.quantisation) else element
            placements[piece.weight] = Placement(element, mean=float(constant in norm_weights), deviation=deviation)
    stored = [weight for weight in placements if (weight.derived or not random) and not weight.borrowed]
    # Writing the wider type first keeps every tensor aligned.
    stored.sort(key=lambda weight: placements[weight].dtype != "fp32" and not weight.quantisation)
    with path.open("wb") as file:
        file.write(make_header({weight.stored_name: _entry(weight, placements[weight]) for weight in stored}))
        for weight in stored:
            element, offset = placements[weight].dtype, file.tell()
            if weight.quantisation:
                chunks = checked_rows(weight, STORED_TYPES[dtype])
            else:
                chunks = _converted(weight, STORED_TYPES[element])
            placements[weight] = Placement(element, offset, _append(chunks, file))
    return placements


def reuse_weights(path: Path, graphs: Sequence[Graph], folder: Path) -> dict[Weight, Placement]:
    """Links to the file of another build of the same graphs."""
    path.symlink_to((folder / path.name).absolute())
    blob = _runtime.read_blob(str(folder / "graph.bin"))
    dtypes = {number: name for name, number in _runtime.ELEMENTS.items()}
    records = blob["weights"][["element", "file_offset", "checksum", "mean", "deviation"]].tolist()
    placements = (Placement(dtypes[element], *rest) for element, *rest in records)
    named = dict(zip(texts_at(blob, blob["weights"]["name"]), placements, strict=True))
    return {weight: named[weight.stored_name] for graph in graphs for weight in graph.weights()}


def _entry(weight: Weight, placement: Placement) -> tuple[np.dtype[Any], tuple[int, ...]]:
    if weight.quantisation:
        return np.dtype(np.uint8), (*weight.shape[:-1], weight.quantisation.row_dtype(weight.shape[-1]).itemsize)
    return STORED_TYPES[placement.dtype], weight.shape


def _append(chunks: Iterable[Array], file: BinaryIO) -> int:
    """Returns the checksum of what it has written."""
    checksum, start = 0, file.tell()
    for chunk in chunks:
        data = chunk.view(np.uint8)
        checksum += _runtime.checksum(data, file.tell() - start)
        file.write(data.data)
    return checksum % 2**64


def _converted(weight: Weight, dtype: np.dtype[Any]) -> Iterator[Array]:
    values = weight.read().reshape(-1)
    for first in range(0, len(values), CHUNK_ELEMENTS):
        chunk = values[first : first + CHUNK_ELEMENTS]
        with np.errstate(over="ignore"):
            converted = np.ascontiguousarray(chunk, dtype)
        if chunk.dtype != dtype and (np.isinf(converted) & np.isfinite(chunk)).any():
            wider = "bf16" if dtype == np.float16 else "fp32"
            remedy = "" if dtype == np.float32 else f"; try --dtype {wider}"
            raise UnsupportedError(f"the weight '{weight.name}' overflows {dtype.name}{remedy}")
        yield converted
