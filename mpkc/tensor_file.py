"""Safetensors files, a tensor at a time. The safetensors library would hold all of them in memory to write one."""

import json
import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from mpkc.errors import ModelFileError
from mpkc.files import refuse_lfs_pointer
from mpkc.ir.values import Array, Weight
from mpkc.limits import MOST_DESCRIPTION_BYTES

DTYPES: dict[str, np.dtype[Any]] = {
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F16": np.dtype(np.float16),
    "F32": np.dtype(np.float32),
    "F64": np.dtype(np.float64),
}
ALL_DTYPES: dict[str, np.dtype[Any]] = DTYPES | {
    "BOOL": np.dtype(np.bool_),
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
CODES = {dtype.name: code for code, dtype in DTYPES.items()}


def map_array(path: Path, offset: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    if not math.prod(shape):
        return np.empty(shape, dtype)
    data = np.memmap(path, np.uint8, "r", offset, math.prod(shape) * dtype.itemsize)
    return np.asarray(data).view(dtype).reshape(shape)


def read_weights(path: Path, dtypes: Mapping[str, np.dtype[Any]] = DTYPES) -> dict[str, Weight]:
    """The file's tensors of these types, which by default are the floating-point ones."""
    try:
        refuse_lfs_pointer(path)
        size = path.stat().st_size
        with path.open("rb") as file:
            start = 8 + int.from_bytes(file.read(8), "little")
            if start > min(size, MOST_DESCRIPTION_BYTES):
                raise ValueError("its header is too long")
            entries = json.loads(file.read(start - 8))
        weights = {}
        for name, entry in entries.items():
            if name != "__metadata__" and entry["dtype"] in dtypes:
                dtype, shape, (first, end) = dtypes[entry["dtype"]], tuple(entry["shape"]), entry["data_offsets"]
                if min(first, 0, *shape) < 0 or end - first != math.prod(shape) * dtype.itemsize or start + end > size:
                    raise ValueError(f"'{name}' is cut short")
                weights[name] = Weight(name, shape, dtype.name, partial(map_array, path, start + first, dtype, shape))
    except OSError as error:
        raise ModelFileError(f"can't read {path}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ModelFileError(f"{path} is not a whole safetensors file: {error}") from error
    return weights


def make_header(tensors: Mapping[str, tuple[np.dtype[Any], tuple[int, ...]]]) -> bytes:
    """For tensors that follow it in this order."""
    entries = {}
    offset = 0
    for name, (dtype, shape) in tensors.items():
        end = offset + math.prod(shape) * dtype.itemsize
        entries[name] = {"dtype": CODES[dtype.name], "shape": shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
