"""Seeded ONNX graphs with forks and joins, broadcasting, reductions, products and data-dependent indices."""

import math

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper


class RandomGraph:
    """Every value stays near one and depends smoothly on the floats, so that rounding can't flip a result."""

    def __init__(self, seed, steps):
        self.rng, self.nodes, self.stored, self.shapes, self.unused = np.random.default_rng(seed), [], [], {}, {}
        self.feeds = {}
        for _ in range(2):
            self.input(self.random([self.pick([1, 2, 3, 5, 8, 17, 40]) for _ in range(self.pick([1, 2, 3, 3]))]))
        for _ in range(steps):
            name = self.pick(list(self.shapes)[-5:])
            self.pick(self.STEPS)(self, name, self.shapes[name])

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def random(self, shape, scale=1.0):
        return np.asarray(self.rng.standard_normal(shape) * scale, np.float32)

    def input(self, array):
        self.feeds[name := f"x{len(self.feeds)}"] = array
        if array.dtype == np.float32:
            self.shapes[name] = array.shape
        return name

    def constant(self, values):
        self.stored.append(numpy_helper.from_array(np.asarray(values), f"c{len(self.stored)}"))
        return self.stored[-1].name

    def node(self, operator, *inputs, shape=None, **attributes):
        """With a shape, later steps may use it."""
        names = [operand if isinstance(operand, str) else self.constant(operand) for operand in inputs]
        self.nodes.append(helper.make_node(operator, names, [name := f"v{len(self.nodes)}"], **attributes))
        for input_name in names:
            self.unused.pop(input_name, None)
        if shape is not None:
            self.shapes[name] = self.unused[name] = tuple(shape)
        return name

    def fitting(self, shape):
        """A value that broadcasts to the shape."""
        fits = [
            name
            for name, sizes in self.shapes.items()
            if len(sizes) <= len(shape) and all(n in (1, m) for n, m in zip(sizes[::-1], shape[::-1], strict=False))
        ]
        if fits and self.rng.random() < 0.75:
            return self.pick(fits)
        return self.constant(self.random([self.pick([1, n]) for n in shape]))

    def axis(self, shape):
        return int(self.rng.integers(len(shape)))

    def unary(self, x, shape):
        self.node(
            self.pick(["Tanh", "Sigmoid", "Relu", "Erf", "Neg", "Softplus", "Sin", "Gelu", "Elu"]), x, shape=shape
        )

    def binary(self, x, shape):
        self.node(self.pick(["Add", "Sub", "Max", "Min", "Mean"]), x, self.fitting(shape), shape=shape)

    def gate(self, x, shape):
        self.node("Mul", self.node("Tanh", self.fitting(shape)), x, shape=shape)

    def select(self, x, shape):
        mask = self.input(self.rng.random([self.pick([1, n]) for n in shape]) < 0.5)
        self.node("Where", mask, x, self.fitting(shape), shape=shape)

    def reduce(self, x, shape):
        axes, keep = sorted({self.axis(shape), self.axis(shape)}), len(shape) < 3 or self.rng.random() < 0.6
        result = [1 if i in axes else n for i, n in enumerate(shape) if keep or i not in axes]
        operator = self.pick(["ReduceMean", "ReduceMax", "ReduceMin", "ReduceLogSumExp"])
        self.node(operator, x, axes, shape=result, keepdims=int(keep))

    def softmax(self, x, shape):
        self.node(self.pick(["Softmax", "LogSoftmax"]), x, shape=shape, axis=self.axis(shape))

    def norm(self, x, shape):
        operator = self.pick(["LayerNormalization", "RMSNormalization"])
        self.node(operator, x, self.random(shape[-1:]), shape=shape, epsilon=0.1)

    def cumsum(self, x, shape):
        axis = self.axis(shape)
        total = self.node("CumSum", x, np.int64(axis), reverse=self.pick([0, 1]), exclusive=self.pick([0, 1]))
        self.node("Div", total, np.float32(shape[axis]), shape=shape)

    def transpose(self, x, shape):
        order = self.rng.permutation(len(shape)).tolist()
        self.node("Transpose", x, shape=[shape[i] for i in order], perm=order)

    def reshape(self, x, shape):
        rest, sizes = math.prod(shape), []
        for _ in range(self.pick([1, 2, 3])):
            sizes.append(self.pick([n for n in range(1, 65) if rest % n == 0]))
            rest //= sizes[-1]
        self.node("Reshape", x, [*sizes, rest], shape=[*sizes, rest])

    def slice(self, x, shape):
        axis, step = self.axis(shape), self.pick([1, 1, 2, -1, -3])
        start, end = int(self.rng.integers(shape[axis])), 9999 if step > 0 else -9999
        size = len(range(shape[axis])[start::step])
        self.node("Slice", x, [start], [end], [axis], [step], shape=(*shape[:axis], size, *shape[axis + 1 :]))

    def concat(self, x, shape):
        axis, count = self.axis(shape), self.pick([1, 1, 13]) if math.prod(shape) < 1000 else 1
        others = [self.node("Expand", self.fitting(shape), list(shape)) for _ in range(count)]
        self.node("Concat", x, *others, shape=(*shape[:axis], (count + 1) * shape[axis], *shape[axis + 1 :]), axis=axis)

    def gather(self, x, shape):
        axis, count = self.axis(shape), self.pick([1, 3, 9])
        places = self.pick([self.input, self.constant])(self.rng.integers(-shape[axis], shape[axis], count))
        self.node("Gather", x, places, shape=(*shape[:axis], count, *shape[axis + 1 :]), axis=axis)

    def scatter(self, x, shape):
        places = self.rng.permutation(shape[0])[:3, None]
        values = self.node("Expand", self.fitting((1, *shape[1:])), [len(places), *shape[1:]])
        self.node("ScatterND", x, self.pick([self.input, self.constant])(places), values, shape=shape)

    def linear(self, x, shape):
        width = self.pick([3, 16, 33]) if math.prod(shape[:-1]) < 2000 else 1
        result = (*shape[:-1], width)
        product = self.node("MatMul", x, self.random((shape[-1], width), shape[-1] ** -0.5))
        self.node("Add", product, self.random(width), shape=result)

    def scaled_product(self, x, shape):
        """The factor may move onto the product, while later steps use the scaled view."""
        if len(shape) > 1 and math.prod(shape) * shape[-1] < 500000:
            order, turned = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2], (*shape[:-2], *shape[:-3:-1])
            view = self.node("Transpose", self.node("Mul", x, np.float32(1 / shape[-2])), shape=turned, perm=order)
            self.node("MatMul", view, self.node("Tanh", x), shape=(*turned[:-1], shape[-1]))
            self.pick([self.linear, self.binary, self.attention])(view, turned)

    def attention(self, x, shape):
        if len(shape) > 1 and math.prod(shape[:-1]) * shape[-2] < 50000:
            other = self.node("Tanh", self.node("Add", x, self.fitting(shape)))
            keys = self.node("Transpose", other, perm=[*range(len(shape) - 2), len(shape) - 1, len(shape) - 2])
            grid, is_used = (*shape[:-1], shape[-2]), self.rng.random() < 0.3
            scores = self.node(
                "Div", self.node("MatMul", x, keys), np.float32(shape[-1] ** 0.5), shape=grid if is_used else None
            )
            weights = self.node("Softmax", self.node("Add", scores, self.fitting(grid)))
            self.node("MatMul", weights, other, shape=shape)

    STEPS = (unary, binary, binary, gate, select, reduce, softmax, norm, cumsum, transpose, reshape, slice, concat)
    STEPS += (gather, scatter, linear, linear, linear, attention, attention, scaled_product)

    def save(self, folder):
        """Returns the path and ONNX Runtime's outputs."""
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self.feeds.items()
        ]
        outputs = [
            helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in self.unused.items()
        ]
        graph = helper.make_graph(self.nodes, "random", inputs, outputs, self.stored)
        onnx.save(
            helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 23)]), folder / "model.onnx"
        )
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level, options.log_severity_level = (
            onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL,
            3,
        )
        results = onnxruntime.InferenceSession(folder / "model.onnx", options).run(None, self.feeds)
        return folder / "model.onnx", dict(zip(self.unused, results, strict=True))
