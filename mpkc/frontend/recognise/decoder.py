"""Recognises a decoder. It is traced over every position of the context, and must be the same at all of them."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mpkc.errors import InputError, UnsupportedError
from mpkc.frontend.node import Node, upstream
from mpkc.frontend.program import Program
from mpkc.frontend.recognise.affine import before_layout
from mpkc.frontend.recognise.attention import AttentionFinder
from mpkc.frontend.recognise.heads import Stretch
from mpkc.frontend.recognise.positions import Sighting, Survey
from mpkc.frontend.recognise.rows import RowFinder
from mpkc.frontend.recognise.signature import FORM, Signature, readings
from mpkc.frontend.tracer import ShapeMismatchError, Tracer
from mpkc.ir.graph import Graph, Port
from mpkc.ir.operator import Operator
from mpkc.ir.values import Activation
from mpkc.ops.attention import Attention
from mpkc.ops.tokens import LOGITS_PORT, TOKENS_PORT

log = logging.getLogger("mpkc")

DEFAULT_CONTEXT = 4096
MOST_NEW_TOKENS, MOST_MASK_ELEMENTS = 1024, 1 << 25  # of one trace


class NoLogitsError(UnsupportedError):
    """Whatever the model is, it wasn't meant to generate."""


class FixedLengthError(UnsupportedError):
    """A decoder that was exported for one step, and is of no use as a general program either."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"{reason}; export again with dynamic_shapes that leave the lengths of tokens and cache free")


@dataclass(frozen=True)
class Decoder:
    graph: Graph
    signature: Signature


@dataclass(frozen=True)
class _Trace:
    stretch: Stretch
    operators: list[Operator]
    sightings: dict[Activation, Sighting]
    finder: RowFinder
    attention: AttentionFinder
    is_movable: bool  # no value of a position has shaped it


def recognise_decoder(
    program: Program, sizes: Mapping[str, int], context: int | None, own_limit: int | None, exact: bool
) -> Decoder:
    wanted = context or min(DEFAULT_CONTEXT, own_limit or DEFAULT_CONTEXT)
    tracing = _first_reading(program, sizes, wanted, exact, bool(context))
    first, length = tracing.first, tracing.signature.length
    if not any(isinstance(operator, Attention) for operator in first.operators):
        raise NoLogitsError("the model has no causal attention")
    vocabulary = first.operators[-1].output.width
    if limit := first.attention.capacity if first.attention.caches else length:
        if context and context > limit:
            raise InputError(f"the model was exported for {limit} tokens, so --max-context can't be {context}")
        wanted = min(wanted, limit) if first.attention.caches else context or limit
    elif length:
        raise FixedLengthError(f"the input '{tracing.signature.tokens.name}' has a fixed length")
    context = context or tracing.longest_context(wanted)

    survey = Survey(context)
    survey.add(first.stretch, first.sightings)
    log.info("checking the model at %d positions", context)
    try:
        for stretch, sightings in tracing.cover(context):
            survey.add(stretch, sightings)
    except UnsupportedError as error:
        raise UnsupportedError(f"{error}; a lower --max-context may avoid that") from error

    ports = Port(TOKENS_PORT, False, ()), Port(LOGITS_PORT, True, (vocabulary,))
    return Decoder(Graph(tuple(map(survey.complete, first.operators)), ports, context), tracing.signature)


def _first_reading(
    program: Program, sizes: Mapping[str, int], context: int, exact: bool, is_wanted: bool
) -> "_Tracing":
    failures: list[tuple[int, UnsupportedError]] = []
    for signature in readings(program, sizes):
        try:
            return _Tracing(signature, context, exact, is_wanted)
        except UnsupportedError as error:
            failures.append((signature.plausibility, error))
    if not failures:
        names = [spec.name for spec in program.inputs if spec.kind != "float"]
        raise UnsupportedError(f"the inputs {names} are not supported; a decoder takes {FORM}")
    raise max(failures, key=lambda failure: failure[0])[1]


def run_trace(
    signature: Signature, stretch: Stretch, tracer: Callable[[], Tracer] = Tracer
) -> tuple[Tracer, list[Node], list[Node]]:
    """The tracer, the inputs and the outputs, once the signature has learned all that a trace can teach it."""
    for _ in range(2 * len(signature.program.inputs) + 2):
        t = tracer()
        inputs = signature.inputs(t, stretch)
        try:
            outputs = signature.program.trace(t, inputs)
        except ShapeMismatchError as mismatch:
            if signature.learn(mismatch):
                continue
            raise
        counters = {
            name: own.before.shape
            for name, own in t.changes.items()
            if own.before.op == "literal" and own.before.kind == "int"
        }
        if not counters:
            return t, inputs, outputs
        signature.counters |= counters
    raise UnsupportedError("the sizes of the cache don't settle; fix them with --dim")


def logits_among(outputs: Sequence[Node], stretch: Stretch) -> Node:
    """They are those of each token, or of each sequence's last."""
    shapes = (stretch.batch, stretch.new), (stretch.batch, 1), (stretch.batch,)
    found = [node for node in outputs if node.shape[:-1] in shapes and node.op not in ("concat", "put")]
    if len(found) != 1:
        raise NoLogitsError(
            f"a decoder must have one output of logits [batch, length, vocabulary], and for tokens "
            f"{list(shapes[0])} this model gives {', '.join(str(list(node.shape)) for node in outputs[:4])}"
        )
    return found[0]


def _check_vocabulary(tokens: Node, logits: Node, is_wanted: bool) -> None:
    """An embedding may be padded. Hidden states or classes are no logits, unless a decoder `is_wanted`."""
    vocabulary = logits.shape[-1]
    for node in upstream([logits]):
        if node.op == "take" and before_layout(node.inputs[1]) is tokens and node.inputs[0].rank == 2:
            rows, width = node.inputs[0].shape
            if vocabulary > rows or (
                vocabulary < rows and not is_wanted and (2 * vocabulary <= rows or vocabulary == width)
            ):
                raise NoLogitsError(f"the model gives {vocabulary} values a token, and embeds {rows} tokens")


def _check_caches_are_free(signature: Signature, tokens: Node, logits: Node, outputs: Sequence[Node]) -> None:
    for cache in (node for node in outputs if node.op == "concat" and node.inputs[0].op == "input"):
        if signature.is_fixed(name := cache.inputs[0].detail):
            embeds = any(node.op == "take" and before_layout(node.inputs[1]) is tokens for node in upstream([cache]))
            if embeds and cache in upstream([logits]):
                raise FixedLengthError(f"the input '{name}' has a fixed length")


def _check_roles(
    signature: Signature, inputs: Sequence[Node], logits: Node, finder: RowFinder, attention: AttentionFinder
) -> None:
    """The compiled model has no such inputs, so one that numbers segments or the like must not pass for one."""
    live, tables = set(upstream([logits])), finder.looked_up
    rotates = any(sighting.table.size for output, sighting in finder.sightings.items() if output not in tables)
    for node in (node for node in inputs if node in live and node.rank == 2 and node.op == "positions"):
        if signature.roles[node.detail] == "mask":
            fits = node in upstream(attention.masks)
        else:
            # A model that looks positions up takes them all from one place.
            own = {table for table in tables.values() if node in upstream([table])}
            elsewhere = node in upstream([logits], lambda other: other not in own and other not in attention.masks)  # noqa: B023
            fits = not own or (own == set(tables.values()) and (elsewhere or not rotates))
        if not fits:
            raise UnsupportedError(f"the input '{node.detail}' is neither a mask nor positions")


class _Tracing:
    """A signature under which a first, small trace is a decoder's."""

    def __init__(self, signature: Signature, context: int, exact: bool, is_wanted: bool) -> None:
        self.signature, self.exact, self.is_wanted = signature, exact, is_wanted
        self.by_position: set[str] = set()
        own_batch, new = signature.tokens.shape[0], signature.length or min(context, 3)
        stretch = Stretch(own_batch if isinstance(own_batch, int) else 2, 0, new)
        self.has_cache = signature.program.has_cache or bool(run_trace(signature, stretch)[0].changes)
        past = min(context - new, 5) if self.has_cache and not signature.length else 0
        self.first = self._trace(stretch._replace(past=past))
        self.by_position = {output.name for output in self.first.sightings}

    def stretch(self, past: int, new: int) -> Stretch:
        """The nearest that the model takes."""
        batch = own if isinstance(own := self.signature.tokens.shape[0], int) else 1
        end, new = past + new, self.signature.length or (new if self.has_cache else past + new)
        return Stretch(batch, max(end - new, 0) if self.has_cache else 0, new)

    def _trace(self, stretch: Stretch) -> _Trace:
        signature = self.signature
        t, inputs, outputs = run_trace(signature, stretch)
        is_movable, logits = not t.has_read_positions, logits_among(outputs, stretch)
        tokens = inputs[signature.program.inputs.index(signature.tokens)]
        _check_vocabulary(tokens, logits, self.is_wanted)
        _check_caches_are_free(signature, tokens, logits, outputs)
        attention = AttentionFinder(t, stretch)
        finder = RowFinder(t, stretch, [tokens], self.exact, attention, self.by_position)
        if logits.size != stretch.rows * logits.shape[-1]:
            finder.keep_all_tokens(logits)
        operators = finder.operators([(LOGITS_PORT, logits)])

        passed_on = attention.passed_on([*outputs, *(change.after for change in t.changes.values())])
        for name, node in zip(signature.program.output_names, outputs, strict=True):
            if node is not logits and node not in passed_on:
                raise UnsupportedError(f"the output '{name}' is neither the logits nor a cache; export without it")
        for name, change in t.changes.items():
            if change.after not in passed_on and name not in signature.counters:
                raise change.after.refuse(f"it changes '{name}', which is neither a cache nor a count of tokens")
        self._check_counters(t, stretch)
        _check_roles(signature, inputs, logits, finder, attention)
        return _Trace(stretch, operators, dict(finder.sightings), finder, attention, is_movable)

    def _check_counters(self, t: Tracer, stretch: Stretch) -> None:
        for name in self.signature.counters:
            after = t.changes[name].after
            if after.varies or np.any(t.compact(after) != stretch.past + stretch.new):
                raise after.refuse(f"it changes '{name}', which is neither a cache nor a count of tokens")

    def _like_first(self, operators: Sequence[Operator], others: Sequence[Operator]) -> None:
        if operators != others:
            name = next((own.name for own, other in zip(operators, others, strict=False) if own != other), LOGITS_PORT)
            raise UnsupportedError(f"{name} is not supported here: it changes with the batch or the length")

    def sightings(self, stretch: Stretch) -> Mapping[Activation, Sighting]:
        first = self.first
        if self.signature.length and first.is_movable and first.attention.capacity:
            return self._moved(stretch)
        trace = first if stretch == first.stretch else self._trace(stretch)
        self._like_first(trace.operators, first.operators)
        return trace.sightings

    def _moved(self, stretch: Stretch) -> Mapping[Activation, Sighting]:
        """Every call has the same shapes, so the first trace serves, with other positions. Equal layers count once."""
        finder, operators = self.first.finder, {operator.output: operator for operator in self.first.operators}
        stretch = stretch._replace(batch=finder.stretch.batch)
        for name, value in self.signature.positions(stretch).items():
            finder.t.give(name, value)
        finder.stretch = stretch
        self.first.attention.move(stretch)
        self._check_counters(finder.t, stretch)
        seen = {}
        for output, observer in finder.observers.items():
            if observer.signature not in seen:
                self._like_first([observer.find()], [operators[output]])
                seen[observer.signature] = finder.sightings[output]
        return {output: seen[observer.signature] for output, observer in finder.observers.items()}

    def longest_context(self, wanted: int) -> int:
        """Less than `wanted` where the graph ends earlier, as it does with a stored table of rotary angles."""
        works, fails, length = min(self.first.stretch.past + self.first.stretch.new, wanted), wanted + 1, wanted
        reason = None
        while works + 1 < fails:
            try:
                self.sightings(self.stretch(length - 1, 1))
                works = length
            except UnsupportedError as error:
                fails, reason = length, error
            length = (works + fails) // 2
        if reason:
            log.warning("the context is limited to %d positions, because beyond them %s", works, reason)
        return works

    def cover(self, context: int) -> Iterator[tuple[Stretch, Mapping[Activation, Sighting]]]:
        """Where the model allows it, each stretch shares a position with the one before."""
        keys = self.first.attention.capacity or context
        # Only a bias has values for each head.
        heads = max((len(own.slopes) for own in self.first.sightings.values() if np.any(own.slopes)), default=1)
        step = self.signature.length or max(min(MOST_NEW_TOKENS, MOST_MASK_ELEMENTS // keys // heads), 1)
        ends = [(max(start - 1, 0), min(start + step, context)) for start in range(0, context, step) if self.has_cache]
        for stretch in dict.fromkeys(self.stretch(past, end - past) for past, end in [*ends, (context - 1, context)]):
            yield stretch, self.sightings(stretch)
