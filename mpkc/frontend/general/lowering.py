"""Turns one trace into operators over whole tensors. A node gets a buffer only if something needs it in memory."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from mpkc.frontend.general.anchors import Anchors, ProductAnchor
from mpkc.frontend.general.products import spell_product
from mpkc.frontend.patterns.expressions import At, ExprBuilder, Source
from mpkc.frontend.patterns.fusion import as_deep_as_fits, fuse
from mpkc.frontend.trace.node import LAYOUT_OPS, REDUCTION_OPS, Node, without_reshape
from mpkc.frontend.trace.precision import Precision
from mpkc.frontend.trace.tracer import Change
from mpkc.ir import index
from mpkc.ir.expression import Expr, load
from mpkc.ir.formula import PRODUCT, Call, Formula
from mpkc.ir.operator import Operator
from mpkc.ir.values import Activation, Constant
from mpkc.ops.elementwise import Elementwise
from mpkc.ops.generated import Generated, elementwise
from mpkc.ops.linear import Linear
from mpkc.ops.products import MaskedAttention, Matmul

MAX_REPEATED = 16  # Each consumer recomputes up to this many operations, which saves a sync.
COSTLY_OPS = {*REDUCTION_OPS, "softmax", "cumsum", "matmul", "put", "add_at", "sin", "cos", "tan", "pow"}
_ELEMENTS = {"float": "fp32", "int": "int64", "bool": "bool"}


class Form(NamedTuple):
    """Gives the shape of a buffer that a linear, a formula or the tensor cores read or write."""

    rows: int
    width: int


class GeneralLowering:
    def __init__(
        self,
        precision: Precision,
        inputs: Mapping[Node, Activation],
        outputs: Sequence[tuple[Node, Activation]],
        changes: Sequence[tuple[Change, Activation]],
    ) -> None:
        self.t, self.precision, self.outputs, self.changes = precision.t, precision, outputs, changes
        results = [*(node for node, _ in outputs), *(change.after for change, _ in changes)]
        self.anchors = Anchors(precision, results)
        self.values = dict(inputs)  # This says where each node is read from.
        self.copies: dict[tuple[Node, Form], Activation] = {}
        self.pending: list[tuple[Node, Activation]] = []
        self.forms = self._choose_forms()
        self.in_place = {without_reshape(change.after): port for change, port in changes if self._is_in_place(change)}
        self.kept = {*inputs, *self.forms, *self.anchors.products, *self.in_place}
        self._keep_shared(results)

    def operators(self) -> list[Operator]:
        found = []
        for node, port in self.outputs:
            core = without_reshape(node)
            is_private = not any(user is not node for user in self.anchors.users[core]) and core not in self.forms
            if core in self.anchors.products and is_private and not self.anchors.users[node]:
                found.append(self._product(self.anchors.products[core], port))
            elif node.size:
                found.append(self._generated(core, port, is_copy=core in self.kept))
        for change, port in self.changes:
            after = without_reshape(change.after)
            if self.in_place.get(after) == port:
                self._value(after)
            elif after.size:
                # The write goes through a buffer, because the new value may be computed from any part of the old.
                between = Activation(f"{port.name}.new", after.size, 1, _ELEMENTS[after.kind])
                found += [
                    self._generated(after, between, is_copy=after in self.kept),
                    elementwise(after.origin, port, (between,), partial(load, 0, kind=after.kind)),
                ]
        while self.pending:
            found.append(self._operator(*self.pending.pop()))
        return found

    def _choose_forms(self) -> dict[Node, Form]:
        forms = {node: Form(*formula) for node, formula in self.anchors.formulas.items()}

        def want(node: Node, form: Form) -> None:
            if (node := without_reshape(node)).varies and node.kind == "float" and node.op not in ("input", "stored"):
                forms.setdefault(node, form)

        for node, linear in self.anchors.linears.items():
            want(linear.input, Form(forms[node].rows, linear.matrix.columns))
        for node, (rows, width) in self.anchors.formulas.items():
            for value in node.inputs if node not in self.anchors.linears else ():
                if value.size == node.size and not self.anchors.vector(value, width):
                    want(value, Form(rows, width))
        self._operands = [node for product in self.anchors.products.values() for node in self.anchors.viewed(product)]
        for anchor in self.anchors.products.values():
            for node in () if anchor.is_exact else self.anchors.viewed(anchor):
                want(node, Form(1, node.size))
        return forms

    def _is_in_place(self, change: Change) -> bool:
        """Tells whether only some places are written, and nothing else reads what they held."""
        put, users = without_reshape(change.after), self.anchors.users
        if put.op != "put" or without_reshape(base := put.inputs[0]) is not change.before or base in put.inputs[1:]:
            return False
        is_result = not self.anchors.outputs.isdisjoint([base, change.before])
        return (
            users[base] == [put]
            and len(users[change.before]) == 1
            and not is_result
            and put not in self.anchors.formulas
        )

    def _keep_shared(self, results: Sequence[Node]) -> None:
        """Gives a buffer to each node that several operators need, unless it is cheap to recompute."""
        self.kept |= {node for node in self._operands if node.varies and node.op != "stored"}
        costs: defaultdict[Node, int] = defaultdict(int)
        for node in self.anchors.nodes:
            cost = MAX_REPEATED + 1 if node.op in COSTLY_OPS else node.op not in LAYOUT_OPS
            costs[node] = (
                0 if node in self.kept or not node.inputs else cost + sum(costs[value] for value in node.inputs)
            )
        readers: defaultdict[Node, set[Node | int]] = defaultdict(set)
        for number, node in enumerate(results):
            readers[node].add(number)
        fused = {node for anchor in self.anchors.products.values() for node in anchor.scores}
        for node in reversed(self.anchors.nodes):
            if (
                len(readers[node]) > 1
                and costs[node] > MAX_REPEATED
                and node.op not in LAYOUT_OPS
                and node not in fused
            ):
                self.kept.add(node)
            own_readers = {node} if node in self.kept else readers[node]
            inputs = [self.anchors.linears[node].input] if node in self.anchors.linears else node.inputs
            for value in inputs if readers[node] else ():
                readers[value] |= own_readers

    def _value(self, node: Node, form: Form | None = None) -> Activation:
        node = without_reshape(node)
        if node not in self.values and (not form or node in self.kept):
            name = str(len(self.values))
            if node in self.forms:
                fresh = self._buffer(name, node, self.forms[node])
            else:
                fresh = Activation(name, node.size, 1, _ELEMENTS[node.kind])
            self.values[node] = self.in_place.get(node, fresh)
            self.pending.append((node, self.values[node]))
        if not form or (self.forms.get(node) == form and node not in self.in_place):
            return self.values[node]
        if (node, form) not in self.copies:
            self.copies[node, form] = self._buffer(f"copy{len(self.copies)}", node, form)
            self.pending.append((node, self.copies[node, form]))
        return self.copies[node, form]

    def _buffer(self, name: str, node: Node, form: Form) -> Activation:
        return Activation(name, form.width, form.rows, self.precision.element(node))

    def _operator(self, node: Node, output: Activation) -> Operator:
        if output != self.values.get(node):
            return self._generated(node, output, is_copy=node in self.kept)
        if linear := self.anchors.linears.get(node):
            source = self._value(linear.input, Form(output.rows, linear.matrix.columns))
            return Linear(node.origin, output, PRODUCT, source, (linear.matrix,), linear.norm)
        if node in self.anchors.formulas:
            operands = tuple(self._formula_operand(value, node) for value in node.inputs)
            return Elementwise(node.origin, output, operands[0] if node.op == "cast" else Call(node.op, operands))
        if node in self.anchors.products:
            return self._product(self.anchors.products[node], output)
        return self._scatter(node, output) if node in self.in_place else self._generated(node, output)

    def _formula_operand(self, value: Node, user: Node) -> Formula:
        form = self.forms[user]
        if (scalar := self.t.scalar(value)) is not None:
            return scalar
        return self.anchors.vector(value, form.width) or self._value(value, form)

    def _builder(self, members: Sequence[Node], repeats: Callable[[Node, At], bool], depth: int) -> ExprBuilder:
        def is_source(node: Node, at: At, distance: int) -> bool:
            if node in members:
                repeats(node, at)  # The test must see the operator's own reduction.
                return False
            return node in self.kept or (node.op not in LAYOUT_OPS and (distance > depth or repeats(node, at)))

        return ExprBuilder(self.precision, is_source)

    def _sources(self, sources: Sequence[Source]) -> tuple[Activation | Constant, ...]:
        return tuple(self._value(source) if isinstance(source, Node) else source for source in sources)

    def _generated(self, node: Node, output: Activation, is_copy: bool = False) -> Generated:
        def spell(builder: ExprBuilder, at: At) -> tuple[Expr, Expr]:
            return builder.element(node, at), index.flat(at, node.shape)

        fused = fuse(node, node.shape, lambda *given: self._builder([] if is_copy else [node], *given), spell)
        return Generated(node.origin, output, self._sources(fused.sources), *fused[1:])

    def _scatter(self, put: Node, output: Activation) -> Generated:
        _, places, values = put.inputs
        axis = put.detail

        def spell(builder: ExprBuilder, at: At) -> tuple[Expr, Expr]:
            place = builder.place(places, (at[axis],), put.shape[axis], builder.element, put)
            target = index.flat((*at[:axis], place, *at[axis + 1 :]), put.shape)
            return builder.element(values, at), index.unless_refused(place, target)

        fused = fuse(put, values.shape, lambda *given: self._builder([], *given), spell)
        return Generated(put.origin, output, self._sources(fused.sources), *fused[1:])

    def _product(self, anchor: ProductAnchor, output: Activation) -> Operator:
        def attempt(depth: int) -> Operator:
            members = anchor.chain + anchor.scores + anchor.scaled_views
            builder = self._builder(members, lambda node, _: node.op in COSTLY_OPS, depth)
            fields = spell_product(anchor, builder)
            name, sources = anchor.product.origin, self._sources(builder.sources)
            if anchor.softmax:
                return MaskedAttention(name, output, sources, **fields)
            return Matmul(name, output, sources, **fields, exact=anchor.is_exact)

        return as_deep_as_fits(anchor.product, attempt)
