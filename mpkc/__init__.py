"""Compiles an exported PyTorch or ONNX model into one persistent CUDA kernel."""

from mpkc.api import build, compile, load
from mpkc.errors import MpkcError
from mpkc.model import Model, Request, Update

__all__ = ["Model", "MpkcError", "Request", "Update", "build", "compile", "load"]
