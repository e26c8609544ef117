"""Proves that a mask is causal or a sliding window, in time that is linear in the context.

For each query, such a mask has three runs of keys: those before the window, those in it, and those after the query. A
value that is monotonic along a run, and equal at its two ends, is the same for all of the run. So only the ends are
evaluated. If a mask's operators don't show it to be monotonic, the proof fails, and decoder/recognise.py falls back to
shorter traces in which every element is evaluated.

Coordinates (`at`) are index arrays, one for each axis of a node. They broadcast over the axes batch, head, query, key
and dim of heads.py. An `Expander` (patterns/affine.py) writes each score as a factor times the product of query and
key, plus an offset, and reads the mask's constants through the function that it is given.
"""

from functools import partial

import numpy as np

from mpkc.errors import UnsupportedError
from mpkc.frontend.decoder.attention.heads import KEY, QUERY
from mpkc.frontend.decoder.attention.masks import MASKED, Mask
from mpkc.frontend.patterns.affine import Coordinates, Expander, Sum, before, broadcast_from, value_at, varies_along
from mpkc.frontend.trace.node import LAYOUT_OPS, Node
from mpkc.frontend.trace.tracer import Tracer
from mpkc.ir.functions import FUNCTIONS
from mpkc.support.arrays import Array

# These are monotonic in each operand, so long as the other is fixed and nothing overflows.
_MONOTONIC = {"less", "less_equal", "add", "sub", "neg", "not", "cast"}
_MAX_MAGNITUDE = 2**61  # A sum or a difference of smaller values can't overflow int64.


class UnprovedMaskError(UnsupportedError):
    def __init__(self, node: Node) -> None:
        super().__init__(f"the mask at {node.origin} can't be checked from the ends of its runs")


def last_query_expander(t: Tracer) -> Expander:
    """Returns an expander that reads constants at the last query alone, from which `classify` guesses the mask."""

    def read_constant(node: Node, at: Coordinates) -> Array:
        return _elements(t, node, tuple(axis[:, :, -1:] if axis.ndim else axis for axis in at))

    return Expander(t, read_constant)


class KeyRuns:
    """Checks for every query the mask that was guessed from the last one.

    `positions` has each query's position, `length` counts the keys, and `mask.reach` is the sliding window, or 0 for
    none. In `bounds`, and in all that `expander` returns, the key axis has one entry for each of the three runs.
    """

    def __init__(self, t: Tracer, mask: Mask, positions: Array, length: int) -> None:
        self.t, self.mask = t, mask
        oldest = np.maximum(positions - mask.reach + 1, 0) if mask.reach else np.zeros_like(positions)
        starts = np.concatenate([np.zeros_like(positions), oldest, positions + 1], KEY)
        ends = np.concatenate([oldest - 1, positions, np.full_like(positions, length - 1)], KEY)
        # The query's own key stands in for an empty run.
        is_empty = starts > ends
        self.bounds = np.where(is_empty, positions, starts), np.where(is_empty, positions, ends)
        self.is_visible = (self.bounds[0] >= oldest) & (self.bounds[0] <= positions)
        self.expander = Expander(t, self._run_values)

    def check(self, softmax: Node, scores: Sum) -> None:
        """Requires visible scores to be only scaled, and the others to be masked. ALiBi is never proved.

        `scores` must come from this object's expander. Its terms without a source are the additive mask.
        """
        scale = scores.total(lambda term: term.source is not None)
        offset = scores.total(lambda term: term.source is None)
        is_right = np.where(self.is_visible, (offset == 0) & (scale == self.mask.scale), offset <= MASKED)
        if self.mask.slopes.any() or not is_right.all():
            raise UnprovedMaskError(softmax)

    def _run_values(self, node: Node, at: Coordinates) -> Array:
        first, last = self._ends(node, at)
        if not np.array_equal(first, last):
            raise UnprovedMaskError(node)
        return first

    def _ends(self, node: Node, at: Coordinates) -> tuple[Array, Array]:
        """Returns a constant at the first and the last key of each run, having shown it to be monotonic in between."""
        at = broadcast_from(at, node.shape)
        if not varies_along(at, QUERY) or not varies_along(at, KEY):
            return self._vector_ends(node, value_at(self.t, node, at))
        if node.op in LAYOUT_OPS:
            return self._ends(node.inputs[0], before(node, at))
        if not _is_elementwise(node):
            raise UnprovedMaskError(node)
        operands = [self._ends(operand, at) for operand in node.inputs]
        if changing := sum(not np.array_equal(first, last) for first, last in operands):
            is_safe = all(np.all(np.abs(end.astype(float)) < _MAX_MAGNITUDE) for ends in operands for end in ends)
            # A test for zero is not monotonic: -1 and 1 agree, though 0 lies between them.
            tests_for_zero = (node.op, node.kind) == ("cast", "bool") or (
                node.op == "not" and node.inputs[0].kind != "bool"
            )
            if changing > 1 or node.op not in _MONOTONIC or tests_for_zero or not is_safe:
                raise UnprovedMaskError(node)
        first, last = (_evaluated(self.t, node, list(values)) for values in zip(*operands, strict=True))
        return first, last

    def _vector_ends(self, node: Node, values: Array) -> tuple[Array, Array]:
        """Does the work of `_ends` for a constant that is no query-by-key matrix, and so is cheap to check in full."""
        if not varies_along((values,), KEY):
            return values, values
        earlier, later = values[:, :, :, :-1], values[:, :, :, 1:]
        if not np.all(earlier <= later) and not np.all(earlier >= later):
            raise UnprovedMaskError(node)
        first, last = map(partial(np.take_along_axis, values, axis=KEY), self.bounds)
        return first, last


def _elements(t: Tracer, node: Node, at: Coordinates) -> Array:
    """Evaluates some elements of a constant, without the others where its operators allow that."""
    at = broadcast_from(at, node.shape)
    if node not in t.known and varies_along(at, KEY) and node.rank > 1:
        if node.op in LAYOUT_OPS:
            return _elements(t, node.inputs[0], before(node, at))
        if _is_elementwise(node):
            operands = [_elements(t, operand, at) for operand in node.inputs]
            return _evaluated(t, node, operands)
    return value_at(t, node, at)


def _evaluated(t: Tracer, node: Node, operands: list[Array]) -> Array:
    """Applies an elementwise node to some elements, and drops the leading axes that `evaluate` may add to them."""
    return t.evaluate(node, operands).reshape(np.broadcast_shapes(*(operand.shape for operand in operands)))


def _is_elementwise(node: Node) -> bool:
    return node.op in FUNCTIONS or node.op == "cast"
