"""Compiles an exported PyTorch or ONNX model into one persistent CUDA kernel."""

from importlib.util import find_spec

if not find_spec("mpkc._runtime"):
    raise ImportError(
        f"the mpkc in {__path__[0]} is source that hasn't been built; "
        "start Python in another folder, or install this one with `pip install --editable .`"
    )

from mpkc.api import build, compile, tune, verify
from mpkc.errors import MpkcError
from mpkc.runtime.generation import Generation, Request, Update
from mpkc.runtime.loading import load
from mpkc.runtime.model import Model
from mpkc.runtime.sequence import Sequence

__all__ = [
    "Generation",
    "Model",
    "MpkcError",
    "Request",
    "Sequence",
    "Update",
    "build",
    "compile",
    "load",
    "tune",
    "verify",
]
