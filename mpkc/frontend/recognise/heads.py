"""Recognises what leads from a projection to its heads: the split, a norm of each head, and the rotation."""

from dataclasses import dataclass

import numpy as np

from mpkc.frontend.node import Depends, Node
from mpkc.frontend.recognise.affine import Coordinates, Expander, Sum, follow_layout, mesh, reshaped, same
from mpkc.frontend.recognise.patterns import NormOf, find_norm
from mpkc.ir.values import Array
from mpkc.ops.attention import Pairing

# The axes of all coordinates in attention.
BATCH, HEAD, QUERY, KEY, DIM = range(5)


@dataclass(frozen=True)
class Window:
    """The tokens of one trace: in each sequence, `new` of them follow `past` earlier ones."""

    batch: int
    past: int
    new: int

    @property
    def rows(self) -> int:
        return self.batch * self.new


@dataclass(frozen=True)
class Heads:
    projection: Node
    count: int
    norm: NormOf | None
    gain: Node | None
    pairing: Pairing
    own: Array  # [position, dimension]: the factor of each dimension itself
    partner: Array  # and that of the dimension that it is paired with


class HeadFinder:
    def __init__(self, expander: Expander, window: Window) -> None:
        self.expander, self.t, self.window = expander, expander.t, window
        self._rotations: dict[Sum, tuple[Pairing, Array, Array]] = {}

    def find(self, node: Node, at: Coordinates, heads: int, dim: int) -> Heads:
        """`at` is where `node` has, for each of the query heads, the vector of each new token."""

        def is_source(value: Node) -> bool:
            is_bias = value.op in ("add", "sub") and not all(own.varies for own in value.inputs)
            return is_bias or self._norm(value, dim) is not None

        total, sources = self.expander.expand(node, at, is_source)
        if len(sources) != 1 or any(term.source is None for term in total.terms):
            raise node.refuse("each of an attention's queries, keys and values must come from one projection")
        source = sources[0]
        norm, gain = self._norm(source, dim) or (None, None)
        batch, head, token, _, own_dim = mesh(self.window.batch, heads, self.window.new, 1, dim)
        dims, projection, count = [], source, 0
        for term in total.terms:
            projection, where = follow_layout(norm.input, term.at) if norm else (source, term.at)
            count, rest = divmod(projection.size, self.window.rows * dim)
            if rest or not count or heads % count or count > heads:
                raise node.refuse("queries, keys and values must each be a whole projection, not a part of a fused one")
            shape = (self.window.batch, self.window.new, count, dim)
            *place, read_dim = reshaped(where, projection.shape, shape)
            whole_head = not norm or (same([term.at[-1]], [read_dim]) and source.size == projection.size)
            if not same(place, [batch, token, head // (heads // count)]) or not whole_head:
                raise node.refuse(
                    "a head must be a run of its own token's projection, and a KV head serve a run of heads"
                )
            dims.append(read_dim)
        if total not in self._rotations:
            self._rotations[total] = _rotation(node, total, dims, own_dim, self.window.new)
        return Heads(projection, count, norm, gain, *self._rotations[total])

    def _norm(self, node: Node, dim: int) -> tuple[NormOf, Node | None] | None:
        gain = None
        if node.op == "mul" and not all(value.varies for value in node.inputs):
            node, gain = sorted(node.inputs, key=lambda value: not value.varies)
            if gain.shape != (dim,) or gain.depends is not Depends.NOTHING:
                return None
        norm = find_norm(self.t, node)
        return (norm, gain) if norm and not norm.centered and node.shape[-1] == dim else None


def _rotation(node: Node, total: Sum, dims: list[Array], own_dim: Array, tokens: int) -> tuple[Pairing, Array, Array]:
    crossing = {id(term): term.live & (read != own_dim) for term, read in zip(total.terms, dims, strict=True)}
    rotated = max(int(np.max((own_dim + 1) * crosses)) for crosses in crossing.values())
    for pairing in (Pairing(rotated), Pairing(rotated, interleaved=True)):
        partners = np.concatenate([pairing.partners(), np.arange(rotated, own_dim.size)])
        terms = zip(crossing.values(), dims, strict=True)
        if rotated % 2 == 0 and all(np.all(~crosses | (read == partners)) for crosses, read in terms):
            break
    else:
        raise node.refuse("a rotary embedding must pair neighbours or halves, among the first dimensions of a head")

    def table(factors: Array) -> Array:
        factors = factors + np.zeros((1, 1, tokens, 1, own_dim.size))
        if not np.all(factors == factors[:1, :1, :, :1]):
            raise node.refuse("its rotary factors differ between heads or sequences, or are not numbers")
        return factors[0, 0, :, 0]

    return (
        pairing,
        table(total.total(lambda term: ~crossing[id(term)])),
        table(total.total(lambda term: crossing[id(term)])),
    )
