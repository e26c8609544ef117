"""Reads an .onnx file without its weights, which stay in their files."""

import math
import mmap
import os
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, numpy_helper

from mpkc.errors import ModelFileError
from mpkc.support.arrays import Array
from mpkc.support.files import refuse_lfs_pointer
from mpkc.support.safetensors_io import map_array

# These are protobuf field numbers and wire types, with the sizes of the fixed-size types.
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9
_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}


def read_model(path: Path) -> onnx.ModelProto:
    """Initializers that the file holds itself come back as external data that points into it."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            model = onnx.ModelProto()
            for first, end in _merge_except(model.MergeFromString, data, 0, len(data), _GRAPH):
                for span in _merge_except(model.graph.MergeFromString, data, first, end, _INITIALIZER):
                    tensor = model.graph.initializer.add()
                    for start, stop in _merge_except(tensor.MergeFromString, data, *span, _RAW_DATA):
                        tensor.data_location = TensorProto.EXTERNAL
                        for key, value in {"location": path.name, "offset": start, "length": stop - start}.items():
                            tensor.external_data.add(key=key, value=str(value))
    except OSError as error:
        raise ModelFileError(f"can't read {path}: {error.strerror}") from error
    except (DecodeError, ValueError, LookupError) as error:
        raise ModelFileError(f"{path} is damaged, cut short or not an ONNX model; export or copy it again") from error
    if not model.graph.output or not model.opset_import:
        raise ModelFileError(f"{path} is cut short or not an ONNX model: it has no outputs or no opset")
    if not all(isinstance(name, str) and "\0" not in name for name in _names(model.graph)):
        raise ModelFileError(f"{path} is damaged: a name in it is not text; export or copy it again")
    return model


def all_nodes(graph: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g)


def _names(graph: onnx.GraphProto) -> Iterator[str | bytes]:
    """Yields the graph's names. The parser gives bytes for a name that isn't UTF-8."""
    for value in (*graph.input, *graph.output):
        yield from (value.name, *(dim.dim_param for dim in value.type.tensor_type.shape.dim))
    yield from (tensor.name for tensor in graph.initializer)
    for node in all_nodes(graph):
        yield from (node.name, node.op_type, *node.input, *node.output, *(field.name for field in node.attribute))


def _merge_except(
    merge: Callable[[bytes], object], data: mmap.mmap, at: int, end: int, wanted: int
) -> Iterator[tuple[int, int]]:
    """Parses the fields of a message, but only yields where the contents of those with one number lie."""
    while at < end:
        start = at
        tag, at = _varint(data, at)
        size, at = _varint(data, at) if tag & 7 in (_VARINT, _DELIMITED) else (_FIXED_BYTES[tag & 7], at)
        contents, at = at, at if tag & 7 == _VARINT else at + size
        if at > end:
            raise ValueError("a field runs past its message")
        if tag == wanted << 3 | _DELIMITED:
            yield contents, at
        else:
            merge(data[start:at])


def _varint(data: mmap.mmap, at: int) -> tuple[int, int]:
    value = 0
    for i in range(10):
        value |= (data[at + i] & 0x7F) << 7 * i
        if data[at + i] < 0x80:
            return value, at + i + 1
    raise ValueError("a number is too long")


def source_of(tensor: TensorProto, model: Path) -> Callable[[], Array]:
    """Checks that the tensor's data is complete, and returns a function that reads it."""
    try:
        if tensor.data_location != TensorProto.EXTERNAL:
            array = numpy_helper.to_array(tensor)
            return lambda: array
        entries = {entry.key: entry.value for entry in tensor.external_data}
        dtype, offset = helper.tensor_dtype_to_np_dtype(tensor.data_type), int(entries.get("offset", 0))
        size, location = math.prod(tensor.dims) * dtype.itemsize, Path(os.path.normpath(entries["location"]))
        if min(offset, 0, *tensor.dims) < 0 or int(entries.get("length", size)) != size:
            raise ValueError("its data doesn't fit its shape")
    except (ValueError, LookupError, TypeError) as error:
        raise ModelFileError(f"{model} is damaged at the tensor '{tensor.name}': {error}") from error
    path = model.parent / location
    if "\0" in str(path) or location.is_absolute() or ".." in location.parts or not _stays_beside(path, model):
        raise ModelFileError(f"the data of '{tensor.name}' is in '{location}', outside the folder of {model}")
    if not path.is_file():
        raise ModelFileError(f"{path} is missing; it holds the weights of {model}, and must stay beside it")
    refuse_lfs_pointer(path)
    if offset + size > path.stat().st_size:
        raise ModelFileError(f"{path} is cut short: '{tensor.name}' lies beyond its end; export or copy it again")
    return partial(map_array, path, offset, dtype, tuple(tensor.dims))


def _stays_beside(path: Path, model: Path) -> bool:
    """Once links are followed, data must be in the model's folder, beside its real file, or in its hub cache."""
    target = Path(os.path.realpath(path))
    folder = model.parent.resolve()
    return target.is_relative_to(folder) or target.parent == model.resolve().parent or _is_hub_blob(target, folder)


def _is_hub_blob(target: Path, folder: Path) -> bool:
    """A file of CACHE/models--OWNER--NAME/snapshots/ links to that repository's blobs/, which may link on to the store
    that all repositories share, CACHE/blobs/XX/HASH.
    """
    for snapshots in folder.parents:
        repository = snapshots.parent
        if snapshots.name == "snapshots" and repository.name.startswith("models--"):
            shared_blob = repository.parent / "blobs" / target.name[:2] / target.name
            return target in (repository / "blobs" / target.name, shared_blob)
    return False


def count_nodes(model: onnx.ModelProto) -> int:
    """Counts the nodes as if functions were inlined, since a small file can expand to any number."""
    functions = {(function.domain, function.name, function.overload): function for function in model.functions}

    @cache
    def of_function(key: tuple[str, str, str]) -> int:
        return of_nodes(all_nodes(functions[key])) if key in functions else 1

    def of_nodes(nodes: Iterator[onnx.NodeProto]) -> int:
        return sum(of_function((node.domain, node.op_type, node.overload)) for node in nodes)

    try:
        return of_nodes(all_nodes(model.graph))
    except RecursionError:
        raise ModelFileError("the model's functions call themselves; export it again") from None
