"""Prints docs/operators.md from the importers' tables."""

import textwrap
from collections.abc import Iterable

from mpkc.frontend import aten_ops, onnx, onnx_ops

PAGE = """\
# Operators

This page is the output of `python -m mpkc.frontend.catalogue`. Any other operator is refused with its node, and so is
an attribute or a variant that mpkc lacks, such as a scatter that multiplies or a pool that rounds up. Sizes and the
conditions of branches must not depend on the values of an input, except within [experts](models.md#experts).

## ONNX

From opset {opset} on. Each passes the node tests of the onnx package, or refuses that test's variant.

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
        opset=onnx.LEAST_OPSET,
        standard=_listed(name for name in names if "." not in name),
        runtime=_listed([misplaced, *(name.rpartition(".")[2] for name in names if "." in name)]),
        aten=_listed(sorted({*aten_ops.FRESH, *aten_ops.VIEWS}, key=lambda name: (name.strip("_"), name))),
    )


if __name__ == "__main__":
    print(page(), end="")
