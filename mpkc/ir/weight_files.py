"""The tensors of a safetensors file, as Weights that are read on demand."""

import json
import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mpkc.errors import ModelFileError
from mpkc.ir.values import Weight
from mpkc.support.files import refuse_lfs_pointer
from mpkc.support.limits import MOST_DESCRIPTION_BYTES
from mpkc.support.safetensors_io import DTYPES, map_array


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
