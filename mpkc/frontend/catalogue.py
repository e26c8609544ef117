"""Prints docs/operators.md from the importers' tables."""

import textwrap
from collections.abc import Iterable

from mpkc.frontend.onnx import importer as onnx
from mpkc.frontend.onnx import ops as onnx_ops
from mpkc.frontend.onnx import opsets as onnx_opsets
from mpkc.frontend.torch import aten_ops

PAGE = """\
# Operators

This page is the output of `python -m mpkc.frontend.catalogue`. Any other operator is refused with its node, and so is
an attribute or a variant that mpkc lacks, such as a scatter that multiplies. An attribute that has its default value is
always accepted. Sizes and the conditions of branches must not depend on the values of an input, except within
[experts](models.md#experts) and for the flag of a [merged decoder](exporting.md#optimums-merged-decoder).

## ONNX

A model of an opset before {opset} is first converted with onnx's version converter. Each operator passes the node tests
of the onnx package, or refuses that test's variant. Where those tests and ONNX Runtime disagree, mpkc follows ONNX
Runtime: `Resize` aligns the corners of the rounded length, and `AveragePool` counts nothing beyond its padding.

{standard}

ONNX Runtime's, in the domain `com.microsoft` but for the first:

{runtime}

## ATen

For `.pt2` files and `torch.compile`, with their forms that work in place. The backend also takes any operator that
PyTorch can decompose into these.

{aten}
"""


def _listed(names: Iterable[str]) -> str:
    return textwrap.fill(", ".join(f"`{name}`" for name in names), 120)


def page() -> str:
    misplaced = "SimplifiedLayerNormalization"
    names = sorted({*onnx_ops.OPERATORS, onnx.BRANCH} - {misplaced})
    return PAGE.format(
        opset=onnx_opsets.MIN_OPSET,
        standard=_listed(name for name in names if "." not in name),
        runtime=_listed([misplaced, *(name.rpartition(".")[2] for name in names if "." in name)]),
        aten=_listed(sorted({*aten_ops.FRESH, *aten_ops.VIEWS}, key=lambda name: (name.strip("_"), name))),
    )


if __name__ == "__main__":
    print(page(), end="")
