"""The corners of ONNX: default attributes, old opsets, empty tensors and lists, and what a refusal advises."""

import inspect

import numpy as np
import onnx
import onnxruntime
import pytest
from models import traced
from onnx import helper, numpy_helper, parser
from onnxruntime.capi import onnxruntime_pybind11_state

from mpkc.errors import UnsupportedError
from mpkc.frontend.onnx import attributes as onnx_attributes
from mpkc.frontend.onnx import quantized as onnx_quantized
from mpkc.frontend.onnx.importer import import_onnx
from mpkc.frontend.onnx.ops import OPERATORS
from mpkc.frontend.trace.steps import Step
from mpkc.frontend.trace.tracer import Tracer

NO_INTS = np.zeros(0, np.int64)


def random(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


@pytest.fixture
def write(tmp_path):
    """Saves a graph from `x` to `y`, with the arrays that it stores."""

    def save(opset, body, x, **stored):
        header = f'<ir_version: 9, opset_import: ["": {opset}, "com.microsoft": 1]>'
        model = parser.parse_model(f"{header} g (float{list(x.shape)} x) => (float[] y) {{ {body} }}")
        model.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), name) for name, v in stored.items())
        onnx.save(model, tmp_path / "model.onnx")
        return tmp_path / "model.onnx"

    return save


def assert_as_onnx_runtime(path, x):
    (want,) = onnxruntime.InferenceSession(path).run(None, {"x": x})
    np.testing.assert_allclose(traced(import_onnx(path), x)[0], want, 1e-4, 1e-5, strict=True)


def assert_defaults_fit(operator, defaults, opset):
    parameters = inspect.signature(OPERATORS[operator]).parameters
    step = onnx_attributes.fit(Step(operator, "node", (), defaults, ("y",)), OPERATORS[operator], opset)
    for name in defaults.keys() & step.keywords.keys() & parameters.keys():
        # The momentum only matters in training.
        if parameters[name].default is not None and name != "momentum":
            assert parameters[name].default == pytest.approx(defaults[name]), (operator, name)


def defaults_of(attributes):
    values = {name: helper.get_attribute_value(proto) for name, proto in attributes.items() if proto.type}
    return {name: value.decode() if isinstance(value, bytes) else value for name, value in values.items()}


def test_every_default_of_the_standard_may_be_spelled_out():
    for operator in filter(onnx.defs.has, OPERATORS):
        for opset in range(11, onnx.defs.onnx_opset_version() + 1):
            if onnx.defs.has(operator, opset):
                attributes = onnx.defs.get_schema(operator, opset).attributes
                defaults = defaults_of({name: attribute.default_value for name, attribute in attributes.items()})
                assert_defaults_fit(operator, defaults, opset)


def test_every_attribute_of_onnx_runtime_is_implemented_or_has_its_default():
    expanded = {onnx_quantized.MATMUL, onnx_quantized.GATHER}
    for schema in onnxruntime_pybind11_state.get_all_operator_schema():
        operator = f"{schema.domain}.{schema.name}".lstrip(".")
        if operator in OPERATORS.keys() - expanded and not onnx.defs.has(operator):
            known = {*inspect.signature(OPERATORS[operator]).parameters}
            assert set(schema.attributes) <= known.union(onnx_attributes.CONTRIB_DEFAULTS.get(operator, ())), operator
            protos = {name: onnx.AttributeProto.FromString(a._default_value) for name, a in schema.attributes.items()}
            assert_defaults_fit(operator, defaults_of(protos), 21)


@pytest.mark.parametrize(
    ("opset", "body", "stored"),
    [
        (21, "y = Squeeze(x, none)", {"none": NO_INTS}),
        (21, "y = ReduceSum(x, none)", {"none": NO_INTS}),
        (21, "y = Slice(x, last, end, axis, last)", {"last": [-1], "end": [2**63 - 1], "axis": [1]}),
        (21, "none = Constant<value_ints: ints = []>() s = Shape(x) t = Concat<axis=0>(s, none) y = Reshape(x, t)", {}),
        (21, "a = Flatten(x) y = Gemm<transA=1, beta=0.0>(a, a, c)", {"c": np.float32([np.inf])}),
        (21, "a = Slice(x, zero, zero) y = Pad(a, pads)", {"zero": [0], "pads": [1, 0, 2, 1, 1, 0]}),
        (21, "a = Slice(x, zero, zero) y = Conv(a, w)", {"zero": [0], "w": random(2, 4, 1)}),
        (21, "a = Slice(x, zero, zero) y = ReduceMean(a, zero)", {"zero": [0]}),
        (11, "a = Slice(x, zero, zero) y = Softmax(a)", {"zero": [0]}),
        (7, "y = BatchNormalization<spatial=1>(x, w, w, w, w)", {"w": np.abs(random(4))}),
        (7, "a, mask = Dropout<ratio=0.3>(x) y = Clip<min=0.0>(a)", {}),
        (9, "a = Pad<pads=[0, 1, 0, 0, 2, 1], value=2.0>(x) y = Slice<starts=[1], ends=[6], axes=[1]>(a)", {}),
        (9, "y, places = TopK<k=2, axis=1>(x)", {}),
    ],
)
def test_a_corner_matches_onnx_runtime(opset, body, stored, write):
    x = random(1, 4, 1)
    assert_as_onnx_runtime(write(opset, body, x, **stored), x)


def test_opset_6_aligns_an_operand_with_an_axis(write):
    x, w = random(3, 3, 3, 3), random(3)
    path = write(6, "a = Add<broadcast=1, axis=2>(x, w) b = Mul<broadcast=1>(a, w) y = PRelu(b, w)", x, w=w)
    product = (x + w[:, None]) * w
    want = np.where(product < 0, product * w[:, None, None], product)
    np.testing.assert_allclose(traced(import_onnx(path), x)[0], want, 1e-6)


def test_converting_an_opset_reads_no_weights(write, tmp_path):
    rows = 2**15
    model = onnx.load(path := write(8, "y = MatMul(x, w)", random(1, rows)))
    weight = model.graph.initializer.add(name="w", dims=[rows, rows], data_type=onnx.TensorProto.FLOAT)
    weight.data_location = onnx.TensorProto.EXTERNAL
    weight.external_data.add(key="location", value="weights.data")
    path.write_bytes(model.SerializeToString())
    with (tmp_path / "weights.data").open("wb") as file:
        file.truncate(4 * rows * rows)
    t = Tracer()
    (y,) = import_onnx(path).trace(t, [t.input("x", (1, rows), "float")])
    assert y.inputs[1].detail.shape == (rows, rows)


def test_a_mask_for_one_key_broadcasts_or_is_refused(write):
    x, body = random(1, 2, 4, 8), "y = Attention(x, x, x, mask)"
    (want,) = traced(import_onnx(write(23, "y = Attention(x, x, x)", x)), x)
    mask = np.ones((4, 1), bool)
    np.testing.assert_allclose(traced(import_onnx(write(23, body, x, mask=mask)), x)[0], want, 1e-5)
    with pytest.raises(UnsupportedError, match="either broadcast or padded"):
        traced(import_onnx(write(24, body, x, mask=mask)), x)


@pytest.mark.parametrize(("batch", "past"), [(2, 0), (1, 2)])
@pytest.mark.parametrize("causal", [0, 1])
def test_group_query_attention_reads_positions_as_onnx_runtime_does(batch, past, causal, write):
    body = f"""y, keys, values = com.microsoft.GroupQueryAttention
        <num_heads=2, kv_num_heads=1, do_rotary=1, causal={causal}, qk_output=0, k_quant_type="NONE">
        (x, "", "", past, past, last, total, cos, sin, positions)"""
    x, angles = random(batch, 3, 64), random(16, 8)
    stored = {"past": random(batch, 1, past, 16), "cos": np.cos(angles), "sin": np.sin(angles)}
    stored |= {"last": np.int32([past + 2] * batch), "total": np.int32(past + 3)}
    assert_as_onnx_runtime(write(21, body, x, positions=[[7, 9, 2], [3, 1, 5]][:batch], **stored), x)


@pytest.mark.parametrize(
    ("opset", "body", "message"),
    [
        (21, "y = Relu<slope=3>(x)", "attribute 'slope' is 3"),
        (21, "y = Relu(x, x)", "input number 2"),
        (21, 'y = Gelu<approximate="fast">(x)', "'approximate' is 'fast'"),
        (21, "y = com.microsoft.RotaryEmbedding<scale=2.0>(x, x, x, x)", "'scale' is 2.0.*only the default, 1.0"),
        (11, "y, a, b, c, d = BatchNormalization(x, x, x, x, x)", "training mode"),
        (7, "y = BatchNormalization<spatial=0>(x, x, x, x, x)", "opset 7, and onnx can't convert it.*spatial"),
        (21, "y = Hardmax(x)", r"'y'\); rewrite that part"),
        (21, "y = DequantizeLinear(x, x)", r"'y'\); export the model without quantization$"),
        (21, "y = com.microsoft.FusedConv(x, x)", r"'y'\); use the file from before ONNX Runtime's optimizer"),
        (21, "a = QuantizeLinear(x, x) y = my.Op(a)", "for QuantizeLinear, .*quantization; for my.Op, export custom"),
    ],
)
def test_a_refusal_gives_the_cause_and_a_remedy_that_fits(opset, body, message, write):
    x = random(1, 4, 1)
    with pytest.raises(UnsupportedError, match=message):
        traced(import_onnx(write(opset, body, x)), x)
