"""The tensors of a safetensors file, as Weights that are read on demand."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from mpkc.errors import ModelFileError
from mpkc.ir.values import Weight
from mpkc.support.files import refuse_lfs_pointer
from mpkc.support.safetensors_io import ALL_DTYPES, map_array

log = logging.getLogger("mpkc")


def read_weights(path: Path, dtypes: Mapping[str, np.dtype[Any]] = ALL_DTYPES) -> dict[str, Weight]:
    """Returns the file's tensors of these types, and warns of any others.

    The library parses and validates the header. It would copy a tensor to hand it to NumPy, so the data is mapped here.
    """
    try:
        refuse_lfs_pointer(path)
        file_bytes = path.stat().st_size
        with safe_open(path, framework="numpy") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            entries = [(name, tensor.get_dtype(), tuple(tensor.get_shape())) for name, tensor in slices.items()]
    except OSError as error:
        raise ModelFileError(f"can't read {path}: {error.strerror or error}") from error
    except SafetensorError as error:
        raise ModelFileError(f"{path} is not a safetensors file, or is damaged or cut short: {error}") from error

    # The library has checked that the tensors follow one another without gaps, up to the end of the file.
    offset = file_bytes - sum(_size_in_bytes(code, shape) for _, code, shape in entries)
    weights = {}
    unreadable = defaultdict(list)
    for name, code, shape in entries:
        if code in dtypes:
            weights[name] = Weight(
                name, shape, dtypes[code].name, partial(map_array, path, offset, dtypes[code], shape)
            )
        else:
            unreadable[code].append(name)
        offset += _size_in_bytes(code, shape)
    for code, names in unreadable.items():
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        log.warning("mpkc can't read tensors of type %s, so it leaves out '%s'%s of %s", code, names[0], others, path)
    return weights


def _size_in_bytes(code: str, shape: tuple[int, ...]) -> int:
    """The first number in a type's code is its width in bits, as in BF16 and F8_E4M3. Only BOOL has none."""
    bits = re.search(r"\d+", code)
    return math.prod(shape) * (int(bits[0]) if bits else 8) // 8
