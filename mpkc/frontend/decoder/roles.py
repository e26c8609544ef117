"""Checks that a decoder's other integer inputs are what they were taken for.

The compiled model takes tokens alone, and makes its own positions and mask. An input that means something else, such as
a style, a prefix length or the numbers of packed documents, would be lost. So each is given other values, and must then
act as positions or a padding mask do.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from mpkc.errors import UnsupportedError
from mpkc.frontend.decoder.attention.finder import AttentionFinder
from mpkc.frontend.decoder.rows import RowFinder
from mpkc.frontend.decoder.signature import Signature
from mpkc.frontend.trace.node import Depends, Node, upstream
from mpkc.support.arrays import Array

# transformers gives these names their meaning, and exporters keep them.
KNOWN_ROLES = {"attention_mask": "mask", "position_ids": "position", "cache_position": "position"}


class DecoderTrace(NamedTuple):
    """Holds what the recogniser has found in one trace."""

    logits: Node
    finder: RowFinder
    attention: AttentionFinder
    given: dict[str, Node]  # These are the inputs for which the signature has a role.
    read: set[str]  # The values of these inputs have shaped the trace.


class RoleError(UnsupportedError):
    def __init__(self, name: str) -> None:
        super().__init__(f"the input '{name}' acts neither as a padding mask nor as positions")


def check_uses(signature: Signature, trace: DecoderTrace) -> None:
    """A mask must reach an attention, and positions must be the only source of what depends on positions."""
    logits, finder, attention, *_ = trace
    live, tables = set(upstream([logits])), finder.looked_up
    rotates = any(sample.table.size for output, sample in finder.samples.items() if output not in tables)
    for name, node in trace.given.items():
        if node not in live:
            continue
        if signature.roles[name] == "mask":
            fits = node in upstream(attention.masks)
        else:
            indexed = {table for table in tables.values() if node in upstream([table])}
            ends = {*indexed, *attention.masks, *_cache_places(attention)}
            has_other_use = node in upstream([logits], lambda other: other not in ends)  # noqa: B023
            fits = not indexed or (indexed == set(tables.values()) and (has_other_use or not rotates))
        if not fits:
            raise RoleError(name)


def unproved_inputs(signature: Signature, trace: DecoderTrace) -> list[str]:
    live = set(upstream([trace.logits]))
    used = (name for name, node in trace.given.items() if node in live or name in trace.read)
    return [name for name in used if KNOWN_ROLES.get(name) != signature.roles[name]]


def prove_role(
    signature: Signature, name: str, trace: DecoderTrace, has_cache: bool, notices: Callable[[str, Array], bool]
) -> None:
    """`notices` traces the model again with another value for an input, and tells whether that moved its positions."""
    node, value = trace.given[name], trace.finder.t.given[name]
    is_mask, (_, past, new) = signature.roles[name] == "mask", trace.finder.trace_shape
    if not is_mask and not has_cache and (not node.rank or node.shape[-1] != new):
        fits = False  # It would be the position of the first token, which is always 0 without a cache.
    elif node not in upstream([trace.logits]):
        fits = notices(name, _with_zero(value, past + new - 1) if is_mask else value + 1)
    else:
        try:
            fits = _pads(trace, name) if is_mask else _numbers_tokens(trace, name)
        except UnsupportedError:
            fits = False
    if not fits:
        raise RoleError(name)


def _pads(trace: DecoderTrace, name: str) -> bool:
    """Tells whether a zero hides its own key and no other. A document id would also cut its query off from the rest."""
    last = trace.finder.trace_shape.past + trace.finder.trace_shape.new - 1

    def keys_of_last_query(hidden_key: int | None) -> Array:
        value = trace.finder.t.given[name]
        with _giving(trace, name, value if hidden_key is None else _with_zero(value, hidden_key)):
            return np.stack([visible[-1, : last + 1] for visible in trace.attention.visible_keys()])

    usual = keys_of_last_query(None)
    hides_one = np.array_equal(keys_of_last_query(last - 1), _with_zero(usual, last - 1))
    sees_itself_alone = np.all(keys_of_last_query(last) == (np.arange(last + 1) == last))
    return bool(usual[:, last - 1].any() and hides_one and not sees_itself_alone)


def _numbers_tokens(trace: DecoderTrace, name: str) -> bool:
    t, attention, node = trace.finder.t, trace.attention, trace.given[name]
    value, (_, past, new) = t.given[name], trace.finder.trace_shape
    if node in upstream(_cache_places(attention)):
        return True
    if encodings := [constant for constant in _constants_from(node, trace.logits) if constant not in attention.masks]:
        # What positions select or rotate must follow from them alone, so reversing them may only reorder it.
        usual = [np.sort(t.dense(constant), None) for constant in encodings]
        with _giving(trace, name, np.flip(value, -1) if value.ndim else value):
            reordered = [np.sort(t.dense(constant), None) for constant in encodings]
        return all(np.allclose(*pair, rtol=1e-5, atol=1e-6) for pair in zip(usual, reordered, strict=True))
    # If the input only builds the mask, it must be what makes the mask causal.
    with _giving(trace, name, value + 1):
        return all(visible[0, past + 1 :].any() for visible in attention.visible_keys()) and new > 1


def _constants_from(source: Node, logits: Node) -> Iterator[Node]:
    """Yields the constants that follow from an input, and that the computation on the tokens reads."""
    readers = (node for node in upstream([logits], lambda node: node.varies) if node.varies)
    constants = {value for node in readers for value in node.inputs if value.depends is Depends.POSITIONS}
    return (constant for constant in constants if source in upstream([constant]))


def _cache_places(attention: AttentionFinder) -> Collection[Node]:
    return [cache.inputs[1] for cache in attention.caches if cache.op == "put"]


def _with_zero(values: Array, place: int) -> Array:
    changed = values.copy()
    changed[..., place] = 0
    return changed


@contextmanager
def _giving(trace: DecoderTrace, name: str, value: Array) -> Iterator[None]:
    t = trace.finder.t
    usual = t.given[name]
    t.give(name, value)
    try:
        yield
    finally:
        t.give(name, usual)
