"""The node tests of the installed onnx package: each that uses only claimed operators passes, or is refused by name."""

import re
import warnings

import numpy as np
import onnx
import pytest
from models import traced
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

from mpkc.errors import UnsupportedError
from mpkc.frontend.onnx.file import all_nodes
from mpkc.frontend.onnx.importer import import_onnx
from mpkc.frontend.onnx.ops import OPERATORS

CLAIMED = {*(name for name in OPERATORS if "." not in name), "If"}
WITHOUT_TESTS = {"SimplifiedLayerNormalization"}  # ONNX Runtime's, though it is in the default domain
SINCE_1_24 = {"Expm1", "GeGLU", "Log1p"}
# These align the corners of a fractional length, which neither ONNX Runtime nor PyTorch does.
UNLIKE_RUNTIMES = {f"test_resize_downsample_scales_{mode}_align_corners" for mode in ("linear", "cubic")}
# This one counts what lies beyond the padding, which ONNX Runtime and the other tests of the operator don't.
UNLIKE_RUNTIMES.add("test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True")


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        found = [({node.op_type for node in all_nodes(case.model.graph)}, case) for case in collect_testcases()]
    return [(used, case) for used, case in found if used <= CLAIMED and case.name not in UNLIKE_RUNTIMES]


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def check(case, path):
    onnx.save(case.model, path)
    program = import_onnx(path)
    for inputs, outputs in case.data_sets:
        inputs, outputs = list(map(as_array, inputs)), list(map(as_array, outputs))
        # The expected values were computed in 16 bits, or rounded to them, and mpkc may keep more digits.
        coarse = any(x.dtype.name in ("float16", "bfloat16") for x in inputs + outputs)
        precise = any(x.dtype == np.float64 for x in inputs)
        for got, want in zip(traced(program, *inputs, precise=precise), outputs, strict=True):
            assert got.shape == want.shape, case.name
            assert got.dtype.kind == {"u": "i", "V": "f"}.get(want.dtype.kind, want.dtype.kind), case.name
            with np.errstate(over="ignore"):
                got, want = (got.astype(want.dtype).astype(float), want.astype(float)) if coarse else (got, want)
            np.testing.assert_allclose(got, want, *((2e-2, 2e-2) if coarse else (1e-3, 1e-5)), err_msg=case.name)


@pytest.mark.parametrize("operator", sorted(CLAIMED - WITHOUT_TESTS))
def test_a_claimed_operator_passes_its_node_tests(operator, cases, tmp_path):
    if operator in SINCE_1_24 and not onnx.defs.has(operator):
        pytest.skip("the installed onnx is older than this operator")
    passed = 0
    for index, (used, case) in enumerate(cases):
        # A test of several operators runs once, with the last of them.
        if operator == ("If" if "If" in used else max(used)):
            try:
                check(case, tmp_path / f"{index}.onnx")
                passed += 1
            except UnsupportedError as error:
                assert re.search(r"\(node '.*'\)|'\w+' (must be a tensor|is u?int)", str(error)), case.name
    assert passed
