"""Recognises causal attention from what it does to every element, and its cache from the flow of data."""

from dataclasses import dataclass

import numpy as np

from mpkc.errors import UnsupportedError
from mpkc.frontend.node import Node
from mpkc.frontend.recognise.affine import (
    Coordinates,
    Expander,
    Sum,
    before_layout,
    broadcast_from,
    follow_layout,
    mesh,
    reshaped,
    same,
)
from mpkc.frontend.recognise.heads import DIM, KEY, QUERY, HeadFinder, Heads, Window
from mpkc.frontend.recognise.patterns import without_guard
from mpkc.frontend.tracer import Tracer
from mpkc.ir.values import Array
from mpkc.ops.attention import MOST_HEAD_DIM

MASKED = -1e4  # added to a score, this or less leaves it no weight


@dataclass(frozen=True)
class Found:
    query: Heads
    key: Heads
    value: Heads
    dim: int
    scale: float
    table: Array  # for the new tokens, as `Pairing.rotate` takes it
    reach: int  # the positions that a query sees, its own included; 0 if each of this trace sees all before it


def is_attention(node: Node) -> bool:
    """Whether it could be nothing else."""
    product = before_layout(node)
    return product.op == "matmul" and all(value.varies for value in product.inputs)


def _is_cache(node: Node) -> bool:
    return node.op == "concat" and node.inputs[0].op == "input"


def _varies_along(at: Coordinates, axis: int) -> bool:
    return any(own.ndim and own.shape[axis] > 1 for own in at)


class AttentionFinder:
    def __init__(self, t: Tracer, window: Window) -> None:
        self.t, self.window, self.expander = t, window, Expander(t)
        self.heads = HeadFinder(self.expander, window)
        self.caches: list[Node] = []  # each concat(past, new) that an attention reads
        self._masks: dict[Sum, tuple[float, int]] = {}

    def find(self, node: Node) -> Found:
        """`node` has the heads of each token side by side."""
        window, product = self.window, before_layout(node)
        dim, length = product.shape[-1], window.past + window.new
        heads, rest = divmod(node.size, window.rows * dim)
        if without_guard(self.t, before_layout(product.inputs[0])).op != "softmax":
            raise product.refuse(
                "it multiplies two computed tensors, and the first is not a softmax of attention scores"
            )
        if rest or product.inputs[0].shape[-1] != length:
            raise product.refuse("attention must cover each token of the cache and of the input, once")
        if dim > MOST_HEAD_DIM:
            raise product.refuse(f"a head may have {MOST_HEAD_DIM} dimensions, and these have {dim}")
        batch, head, token, earlier, own_dim = mesh(window.batch, heads, window.new, length, dim)
        _, at = follow_layout(
            node, reshaped((batch, token, head, own_dim), (window.batch, window.new, heads, dim), node.shape)
        )
        (weights, weights_at), (values, values_at) = _operands(product, at, earlier)

        softmax, at = follow_layout(weights, weights_at)
        softmax = without_guard(self.t, softmax)
        axis = softmax.detail
        in_rows = same([at[axis]], [earlier]) and not _varies_along((*at[:axis], *at[axis + 1 :]), KEY)
        if not in_rows or softmax.shape[axis] != length or _varies_along(at, DIM):
            raise softmax.refuse("it must be taken over the keys of one query")
        scores, sources = self.expander.expand(softmax.inputs[0], at, lambda _: False)
        dots = [term for term in scores.terms if term.source is not None]
        if len(dots) != 1 or not is_attention(sources[0]) or sources[0].inputs[0].shape[-1] != dim:
            raise sources[0].refuse(
                "attention scores must be scaled products of queries and keys as wide as the values"
            )
        if scores not in self._masks:
            self._masks[scores] = _scale_and_reach(softmax, scores, window.past + token, earlier)
        scale, reach = self._masks[scores]

        (queries, queries_at), (keys, keys_at) = _operands(sources[0], dots[0].at, own_dim)
        query = self.heads.find(queries, queries_at, heads, dim)
        key, key_factor = self._cached(keys, keys_at, heads, dim)
        value, value_factor = self._cached(values, values_at, heads, dim)
        if value.norm or value.pairing.dims or np.any(value.own * value_factor != 1) or value.count != key.count:
            raise values.refuse("values must be used as their projection gives them, with as many heads as the keys")
        table, factor = _shared_table(sources[0], query, key)
        return Found(query, key, value, dim, float(np.float32(scale * key_factor * factor)), table, reach)

    def _cached(self, node: Node, at: Coordinates, heads: int, dim: int) -> tuple[Heads, float]:
        """Keys or values, and the factor that is applied after the cache."""
        window = self.window
        total, sources = self.expander.expand(node, at, _is_cache)
        if not any(map(_is_cache, sources)):
            if window.past or _varies_along(at, QUERY):
                raise node.refuse("keys and values must be their cache, joined with those of the new tokens")
            return self.heads.find(
                node, tuple(own.swapaxes(QUERY, KEY) if own.ndim else own for own in at), heads, dim
            ), 1
        cache, term = sources[0], total.terms[0]
        batch, head, token, earlier, own_dim = mesh(window.batch, heads, window.new, window.past + window.new, dim)
        kv_head = head // max(heads // cache.shape[1], 1)
        plain = len(total.terms) == 1 and term.factor.size == 1 and term.live.all()
        if (
            not plain
            or len(cache.inputs) != 2
            or cache.detail != 2
            or not same(term.at, [batch, kv_head, earlier, own_dim])
        ):
            raise cache.refuse("a cache must be [batch, KV heads, positions, head size], and be read as it is stored")
        self.caches.append(cache)
        return self.heads.find(cache.inputs[1], (batch, kv_head, token, own_dim), heads, dim), term.factor.item()


def _operands(product: Node, at: Coordinates, summed: Array) -> list[tuple[Node, Coordinates]]:
    *leading, row, column = at
    places = (*leading, row, summed), (*leading, summed, column)
    return [(value, broadcast_from(own, value.shape)) for value, own in zip(product.inputs, places, strict=True)]


def _scale_and_reach(softmax: Node, scores: Sum, position: Array, earlier: Array) -> tuple[float, int]:
    """The last query suggests both, and every score must then agree."""
    scale, offset = scores.total(lambda term: term.source is not None), scores.total(lambda term: term.source is None)
    last = np.broadcast_to(offset, np.broadcast_shapes(offset.shape, earlier.shape))[-1, -1, -1, :, -1]
    reach = int(np.argmax(last[::-1] <= MASKED))
    seen = earlier <= position
    if reach:
        seen &= earlier > position - reach
    right = np.where(seen, (offset == 0) & (scale == scale.flat[-1]), offset <= MASKED)
    if not right.all():
        wrong = np.unravel_index(np.argmin(right), right.shape)
        query, key = int(position.flat[wrong[QUERY]]), int(wrong[KEY])
        how = "is hidden from, or biased for," if seen[0, 0, wrong[QUERY], key, 0] else "isn't hidden from"
        raise UnsupportedError(
            f"the attention at {softmax.origin} is not supported: its mask is neither plainly causal nor a sliding "
            f"window, as position {key} {how} position {query}"
        )
    return float(scale.flat[-1]), reach


def _shared_table(node: Node, query: Heads, key: Heads) -> tuple[Array, float]:
    """The one rotation of both, and what is left over as a factor of the scores."""
    rotated, dim = key.pairing.dims, key.own.shape[1]
    key_factor = key.own[0, -1] if rotated < dim else 1
    queries, keys = np.hstack([query.own, query.partner]), np.hstack([key.own, key.partner]) / (key_factor or np.nan)
    query_factor = np.vdot(queries, keys) / (np.vdot(keys, keys) or np.nan)
    alike = query.pairing == key.pairing and np.allclose(queries, query_factor * keys, 1e-5, 1e-6)
    if not alike or not np.allclose(keys[:, rotated:dim], 1):
        raise node.refuse("queries and keys must get the same rotary embedding")
    if (query.norm and query.norm.epsilon) != (key.norm and key.norm.epsilon):
        raise node.refuse("queries and keys must both have a norm with one epsilon, or neither")
    return np.hstack([keys[:, :rotated], keys[:, dim : dim + rotated]]), float(query_factor * key_factor)
