"""Follows elements back through layout changes and constant factors, to the elements that they are sums of.

However a graph spells a head split, a rotation or a mask, this gives what it does to every element. Coordinates are
arrays that broadcast against each other, so that costs little at any size.
"""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import TypeAlias

import numpy as np

from mpkc.frontend.trace.node import LAYOUT_OPS, Node, Shape
from mpkc.frontend.trace.tracer import Tracer
from mpkc.support.arrays import Array

Coordinates: TypeAlias = tuple[Array, ...]
MAX_EXPANDED = 256
_ZERO, _ONE, _TRUE = np.asarray(0), np.asarray(1.0), np.asarray(True)


def mesh(*sizes: int) -> Coordinates:
    return tuple(np.ix_(*map(np.arange, sizes)))


def same(a: Sequence[Array], b: Sequence[Array]) -> bool:
    return len(a) == len(b) and all(map(_equal_everywhere, a, b))


def _equal_everywhere(x: Array, y: Array) -> bool:
    """The last row settles most cases, before a row and a column are broadcast to a whole matrix."""
    x, y = np.broadcast_arrays(x, y)
    return (x.ndim < 2 or np.array_equal(x[..., -1:, :], y[..., -1:, :])) and np.array_equal(x, y)


def varies_along(at: Coordinates, axis: int) -> bool:
    return any(values.ndim and values.shape[axis] > 1 for values in at)


def reshaped(at: Coordinates, shape: Shape, other: Shape) -> Coordinates:
    """Returns the coordinates of the same elements in another shape. Only axes that split or merge are mixed."""
    result = [_ZERO] * len(other)
    mine, theirs = ([axis for axis, size in enumerate(sizes) if size != 1] for sizes in (shape, other))
    while mine:
        flat, size_so_far, other_size, group = _ZERO, 1, 1, []
        while size_so_far == 1 or size_so_far != other_size:
            if size_so_far <= other_size:
                axis = mine.pop(0)
                flat, size_so_far = flat * shape[axis] + at[axis], size_so_far * shape[axis]
            else:
                group.append(theirs.pop(0))
                other_size *= other[group[-1]]
        for axis in reversed(group[1:]):
            flat, result[axis] = np.divmod(flat, other[axis])
        is_in_range = not flat.size or (flat.min() >= 0 and flat.max() < other[group[0]])
        result[group[0]] = flat if is_in_range else flat % other[group[0]]
    return tuple(map(compacted, result))


def compacted(values: Array) -> Array:
    for axis in range(values.ndim):
        if values.shape[axis] > 1:
            first = values.take([0], axis)
            # The last elements settle most cases without a pass over all of them.
            if np.all(values.take([-1], axis) == first) and np.all(values == first):
                values = first
    return values


def broadcast_from(at: Coordinates, shape: Shape) -> Coordinates:
    return tuple(
        _ZERO if size == 1 else indices for indices, size in zip(at[len(at) - len(shape) :], shape, strict=True)
    )


def before(node: Node, at: Coordinates) -> Coordinates:
    source = node.inputs[0]
    if node.op == "reshape":
        return reshaped(at, node.shape, source.shape)
    if node.op == "transpose":
        return tuple(at[node.detail.index(axis)] for axis in range(node.rank))
    if node.op == "slice":
        axis, picked = node.detail
        return (*at[:axis], picked.start + at[axis] * picked.step, *at[axis + 1 :])
    return broadcast_from(at, source.shape)


def follow_layout(node: Node, at: Coordinates, until: Collection[Node] = ()) -> tuple[Node, Coordinates]:
    while node.op in LAYOUT_OPS and node not in until:
        node, at = node.inputs[0], before(node, at)
    return node, at


@dataclass(frozen=True)
class Term:
    """Where it is `live`, a term is `factor` times an element of its source, or just `factor` if it has no source."""

    source: int | None
    at: Coordinates
    factor: Array
    live: Array


@dataclass(frozen=True, eq=False)
class Sum:
    terms: tuple[Term, ...]

    def total(self, chosen: Callable[[Term], Array | bool]) -> Array:
        """Adds up the factors of the chosen terms."""
        with np.errstate(all="ignore"):
            parts = (np.where(term.live & chosen(term), term.factor, 0) for term in self.terms)
            return np.asarray(reduce(np.add, parts))


class Expander:
    """The layers of a model repeat one structure, so it is expanded once and they share the `Sum`."""

    def __init__(self, t: Tracer, read_constant: Callable[[Node, Coordinates], Array] | None = None) -> None:
        """`read_constant` may give a constant at only some of the coordinates, and the factors then have its shape."""
        self.t = t
        self._read_constant = read_constant or partial(value_at, t)
        self._known: dict[Hashable, Sum] = {}
        self.used: list[Sum] = []  # It lists the sums returned since the caller last cleared it.

    def forget(self) -> None:
        self._known.clear()
        self.used.clear()

    def expand(self, node: Node, at: Coordinates, is_source: Callable[[Node], bool]) -> tuple[Sum, list[Node]]:
        """Also returns the sources, which the terms name by their index."""
        sources: list[Node] = []
        structure: list[Hashable] = [(indices.shape, indices.tobytes()) for indices in at]
        pending = [node]
        while pending:
            if len(structure) > MAX_EXPANDED:
                raise node.refuse(f"it is a sum of more than {MAX_EXPANDED} operations")
            last = pending.pop()
            if not last.varies:
                structure.append(last)
            elif is_source(last) or not _is_affine(last):
                sources += [] if last in sources else [last]
                structure.append((sources.index(last), last.shape))
            else:
                structure.append((last.structure, len(last.inputs)))
                pending += last.inputs
        key = tuple(structure)
        if key not in self._known:
            with np.errstate(all="ignore"):
                self._known[key] = Sum(tuple(self._terms(node, Term(None, at, _ONE, _TRUE), sources)))
        self.used.append(self._known[key])
        return self._known[key], sources

    def _terms(self, node: Node, term: Term, sources: list[Node]) -> Iterator[Term]:
        def of(value: Node, factor: Array | float = 1, live: Array = _TRUE) -> Iterator[Term]:
            scaled = Term(None, broadcast_from(term.at, value.shape), term.factor * factor, term.live & live)
            return self._terms(value, scaled, sources)

        if not node.varies:
            yield replace(term, factor=term.factor * self._read_constant(node, term.at))
        elif node in sources:
            yield replace(term, source=sources.index(node))
        elif node.op in LAYOUT_OPS:
            yield from self._terms(node.inputs[0], replace(term, at=before(node, term.at)), sources)
        elif node.op == "concat":
            axis, along = node.detail, term.at[node.detail]
            for part in node.inputs:
                live = term.live & (along >= 0) & (along < part.shape[axis])
                if live.any():
                    at = (*term.at[:axis], along.clip(0, part.shape[axis] - 1), *term.at[axis + 1 :])
                    yield from self._terms(part, replace(term, at=at, live=live), sources)
                along = along - part.shape[axis]
        elif node.op == "where":
            condition = self._read_constant(node.inputs[0], term.at)
            yield from of(node.inputs[1], live=condition)
            yield from of(node.inputs[2], live=~condition)
        elif node.op in ("mul", "div"):
            value, constant = sorted(node.inputs, key=lambda operand: not operand.varies)
            factor = self._read_constant(constant, term.at).astype(np.float64)
            yield from of(value, factor if node.op == "mul" else 1 / factor)
        else:
            for value, sign in zip(node.inputs, {"neg": [-1], "add": [1, 1], "sub": [1, -1]}[node.op], strict=True):
                yield from of(value, sign)


def _is_affine(node: Node) -> bool:
    if node.op == "mul":
        return not all(value.varies for value in node.inputs)
    if node.op in ("div", "where"):
        return not node.inputs[1 if node.op == "div" else 0].varies
    return node.op in LAYOUT_OPS or node.op in ("concat", "neg", "add", "sub")


def value_at(t: Tracer, constant: Node, at: Coordinates) -> Array:
    compact = t.compact(constant)
    return np.asarray(compact[broadcast_from(at, compact.shape)])


def matmul_operands(product: Node, at: Coordinates, summed: Array) -> list[tuple[Node, Coordinates]]:
    *leading, row, column = at
    places = (*leading, row, summed), (*leading, summed, column)
    return [(value, broadcast_from(place, value.shape)) for value, place in zip(product.inputs, places, strict=True)]
