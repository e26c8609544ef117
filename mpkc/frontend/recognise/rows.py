"""Turns one trace into operators over rows. It works back from the outputs, so only what they need must be known."""

from collections.abc import Sequence

import numpy as np

from mpkc.frontend.node import Depends, Node
from mpkc.frontend.recognise.affine import LAYOUT_OPS, before_layout, follow_layout, mesh, reshaped, same
from mpkc.frontend.recognise.attention import AttentionFinder, is_attention
from mpkc.frontend.recognise.heads import Heads
from mpkc.frontend.recognise.patterns import find_norm
from mpkc.frontend.recognise.positions import Sighting
from mpkc.frontend.recognise.weights import matrix_of, vector_of
from mpkc.frontend.tracer import Tracer
from mpkc.ir.formula import PRODUCT, Call, Formula
from mpkc.ir.functions import FUNCTIONS
from mpkc.ir.operator import Operator
from mpkc.ir.values import Activation
from mpkc.ops.attention import Attention
from mpkc.ops.elementwise import Elementwise, Input, Output
from mpkc.ops.linear import Linear
from mpkc.ops.norm import Norm, RmsNorm
from mpkc.ops.tokens import Embed


class RowFinder:
    """Each node that it accepts holds `rows` rows, one after another, whatever its shape."""

    def __init__(self, t: Tracer, rows: int, inputs: Sequence[Node], attention: AttentionFinder | None = None) -> None:
        self.t, self.rows, self.inputs, self.attention = t, rows, inputs, attention
        # What each attention doesn't have yet, because it takes all traces to know.
        self.sightings: dict[Activation, Sighting] = {}
        self._values: dict[Node, Activation] = {}
        self._pending: list[Node] = []

    def operators(self, outputs: Sequence[tuple[str, Node]]) -> list[Operator]:
        last: list[Operator] = []
        for port, (name, node) in enumerate(outputs, len(self.inputs)):
            value = self._value(node)
            last.append(Output(name, Activation(f"port{port}", value.width), port, value))
        found: dict[int, Operator] = {}
        while self._pending:
            node = self._pending.pop()
            found[node.index] = self._operator(node, self._values[node])
        return [found[index] for index in sorted(found)] + last

    def _value(self, node: Node) -> Activation:
        if not node.varies:
            raise node.refuse("it must depend on the model's input")
        if node.size % self.rows or not node.size:
            raise node.refuse("it must keep a row for each token, or for each row of the input")
        while (source := self._same_rows(node)) is not node:
            node = source
        if node not in self._values:
            self._values[node] = Activation(str(len(self._values)), node.size // self.rows)
            self._pending.append(node)
        return self._values[node]

    def _same_rows(self, node: Node) -> Node:
        if node.op == "cast" and (node.inputs[0].kind, node.kind) == ("bool", "float"):
            return node.inputs[0]
        if node.op not in LAYOUT_OPS or is_attention(node):
            return node
        shape = (self.rows, node.size // self.rows)
        source, at = follow_layout(node, reshaped(mesh(*shape), shape, node.shape))
        if source.size != node.size or not same(reshaped(at, source.shape, shape), mesh(*shape)):
            while node.op == "reshape":
                node = node.inputs[0]
            raise node.refuse("outside attention, tensors can't be cut, repeated or reordered")
        return source

    def _operator(self, node: Node, output: Activation) -> Operator:
        if is_attention(node):
            return self._attention(node, output)
        if node.op == "input" and not self.attention:
            return Input(node.detail, output, self.inputs.index(node))
        if node.op == "take" and self._is_embedding(node):
            return Embed(node.origin, output, matrix_of(self.t, node.inputs[0], transposed=False))
        if node.op == "matmul":
            x, matrix = node.inputs
            if matrix.varies or x.size != self.rows * x.shape[-1] or matrix.shape[-1] != output.width:
                raise node.refuse("it must multiply whole rows by one constant matrix on their right")
            return Linear(node.origin, output, PRODUCT, self._value(x), (matrix_of(self.t, matrix, transposed=True),))
        if norm := find_norm(self.t, node):
            if node.shape[-1] != output.width:
                raise node.refuse("a norm must cover a whole row, or each head of an attention's queries and keys")
            return Norm(node.origin, output, PRODUCT, self._value(norm.input), norm.epsilon, norm.centered)
        if node.op in FUNCTIONS and all(value.kind != "int" for value in (node, *node.inputs) if value.varies):
            return Elementwise(node.origin, output, Call(node.op, tuple(self._operand(x, node) for x in node.inputs)))
        raise node.refuse("of such operators, only those that are part of a norm, an embedding or attention are")

    def _is_embedding(self, node: Node) -> bool:
        table, tokens = node.inputs
        tokens = tokens.inputs[0] if tokens.op == "reshape" else tokens
        return tokens is self.inputs[0] and node.detail == 0 and table.rank == 2 and not table.varies

    def _attention(self, node: Node, output: Activation) -> Attention:
        origin = before_layout(node).origin
        if not self.attention:
            raise before_layout(node).refuse("it multiplies two computed tensors, outside the attention of a decoder")
        found = self.attention.find(node)
        self.sightings[output] = Sighting(found.table, found.reach)
        projections = tuple(self._value(heads.projection) for heads in (found.query, found.key, found.value))
        if projections[0].width != output.width:
            raise before_layout(node).refuse("each head must have a query of its own")
        norms = tuple(norm for heads in (found.query, found.key) if (norm := self._head_norm(heads, found.dim)))
        return Attention(
            origin, output, projections, found.key.count, found.dim, found.scale, found.key.pairing, None, norms
        )

    def _head_norm(self, heads: Heads, dim: int) -> RmsNorm | None:
        gain = heads.gain or self.t.literal(np.ones(dim))
        return RmsNorm(vector_of(self.t, gain), heads.norm.epsilon) if heads.norm else None

    def _operand(self, value: Node, user: Node) -> Formula:
        if value.varies:
            if value.size != user.size:
                raise user.refuse("outside a norm, it can't broadcast one computed tensor over another")
            return self._value(value)
        if (scalar := self.t.scalar(value)) is not None:
            return scalar
        if value.depends is Depends.NOTHING:
            width = user.size // self.rows
            if value.shape[-1] == value.size == width:
                return vector_of(self.t, value)
            rows = np.broadcast_to(self.t.compact(value), user.shape).reshape(self.rows, width)
            if np.all(rows == rows[0]):
                return vector_of(self.t, self.t.literal(rows[0]))
        raise user.refuse("its constant operand differs from row to row, as learned positions do")
