"""Recognises a decoder. It is traced over every position of the context, and must be the same at all of them."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import permutations

import numpy as np

from mpkc.errors import InputError, UnsupportedError
from mpkc.frontend.node import Node
from mpkc.frontend.program import InputSpec, Program
from mpkc.frontend.recognise.attention import AttentionFinder
from mpkc.frontend.recognise.heads import Window
from mpkc.frontend.recognise.positions import Sighting, Survey
from mpkc.frontend.recognise.rows import RowFinder
from mpkc.frontend.tracer import Tracer
from mpkc.ir.graph import Graph, Port
from mpkc.ir.operator import Operator
from mpkc.ir.values import Activation
from mpkc.ops.tokens import LOGITS_PORT, TOKENS_PORT, Embed

log = logging.getLogger("mpkc")

DEFAULT_CONTEXT = 4096
MOST_NEW_TOKENS, MOST_MASK_ELEMENTS = 1024, 1 << 25  # of one trace
FORM = "token ids [batch, length], and optionally positions, a padding mask and a cache [batch, heads, past, size]"


class NearDecoderError(UnsupportedError):
    pass


@dataclass(frozen=True)
class _Trace:
    window: Window
    operators: list[Operator]
    sightings: dict[Activation, Sighting]


@dataclass(frozen=True)
class _Decoder:
    """A program, and what each of its integer inputs is taken for."""

    program: Program
    sizes: Mapping[str, int]
    tokens: InputSpec
    roles: Mapping[str, str]

    @property
    def has_cache(self) -> bool:
        return any(spec.kind == "float" for spec in self.program.inputs)

    def window(self, batch: int, past: int, new: int) -> Window:
        """The nearest that the model takes."""
        own_batch, own_length = self.tokens.shape
        batch = own_batch if isinstance(own_batch, int) else batch
        return (
            Window(batch, past, new)
            if self.has_cache
            else Window(batch, 0, own_length if isinstance(own_length, int) else past + new)
        )

    def trace(self, window: Window) -> _Trace:
        t = Tracer()
        inputs = [self._input(t, spec, window) for spec in self.program.inputs]
        outputs = self.program.trace(t, inputs)
        logits = [node for node in outputs if node.rank == 3 and node.shape[:2] == (window.batch, window.new)]
        if len(logits) != 1:
            raise UnsupportedError(
                f"a model that takes tokens must be a decoder, with one output of logits [batch, length, vocabulary]; "
                f"for tokens {[window.batch, window.new]} its first output is {list(outputs[0].shape)}"
            )
        attention = AttentionFinder(t, window)
        finder = RowFinder(t, window.rows, [inputs[self.program.inputs.index(self.tokens)]], attention)
        operators = finder.operators([(LOGITS_PORT, logits[0])])
        pasts = [cache.inputs[0] for cache in attention.caches]
        for cache in attention.caches:
            if cache not in outputs or pasts.count(cache.inputs[0]) > 1:
                raise cache.refuse("a cache must serve one attention, and leave the model whole as an output")
        for name, node in zip(self.program.output_names, outputs, strict=True):
            if node is not logits[0] and node not in attention.caches:
                raise UnsupportedError(f"the output '{name}' is neither the logits nor a cache; export without it")
        return _Trace(window, operators, finder.sightings)

    def _input(self, t: Tracer, spec: InputSpec, window: Window) -> Node:
        batch, end = window.batch, window.past + window.new
        if spec is self.tokens:
            return t.input(spec.name, (batch, window.new), "int")
        if spec.kind == "float":
            heads, dim = (self.sizes[size] if isinstance(size, str) else size for size in spec.shape[1::2])
            return t.input(spec.name, (batch, heads, window.past, dim), "float")
        row = np.ones(end, int) if self.roles[spec.name] == "mask" else np.arange(window.past, end)
        values = np.tile(row, (batch, 1)) if len(spec.shape) == 2 else row
        return t.positions(spec.name, values.astype(bool if spec.kind == "bool" else int))


def recognise_decoder(
    program: Program, sizes: Mapping[str, int], context: int | None, own_limit: int | None, exact: bool
) -> Graph:
    _check_inputs(program, sizes)
    wanted = context or min(DEFAULT_CONTEXT, own_limit or DEFAULT_CONTEXT)
    decoder, first = _assign_roles(program, sizes, wanted)
    if isinstance(length := decoder.tokens.shape[1], int):
        if context and context > length:
            raise InputError(f"the model was exported for {length} tokens, so --max-context can't be {context}")
        context = context or length
    context = context or _longest_context(decoder, first, wanted)

    survey = Survey(context)
    survey.add(first.window, first.sightings)
    log.info("checking the model at %d positions", context)
    for window in dict.fromkeys(_windows(decoder, context)):
        try:
            survey.add(window, _trace_like(decoder, window, first).sightings)
        except UnsupportedError as error:
            raise UnsupportedError(f"{error}; a lower --max-context may avoid that") from error

    vocabulary = first.operators[-1].output.width
    for operator in first.operators:
        if isinstance(operator, Embed) and operator.table.rows < vocabulary:
            raise UnsupportedError(f"the model has {vocabulary} logits, and embeds only {operator.table.rows} tokens")
    ports = Port(TOKENS_PORT, False, ()), Port(LOGITS_PORT, True, (vocabulary,))
    return Graph(tuple(map(survey.complete, first.operators)), ports, context)


def _check_inputs(program: Program, sizes: Mapping[str, int]) -> None:
    for spec in program.inputs:
        if len(spec.shape) not in ((4,) if spec.kind == "float" else (1, 2)):
            raise UnsupportedError(
                f"the input '{spec.name}' {list(spec.shape)} is not supported; a decoder takes {FORM}"
            )
        for size in spec.shape[1::2] if spec.kind == "float" else ():
            if isinstance(size, str) and size not in sizes:
                raise InputError(f"the heads of the cache '{spec.name}' have a free size; fix it with --dim {size}=N")
    caches = [spec for spec in program.inputs if spec.kind == "float"]
    for spec in program.inputs if caches else ():
        if isinstance(spec.shape[2 if spec.kind == "float" else -1], int):
            raise UnsupportedError(
                f"the input '{spec.name}' has a fixed length; export again with dynamic_shapes that leave the lengths "
                "of the tokens and of the cache free"
            )


def _assign_roles(program: Program, sizes: Mapping[str, int], context: int) -> tuple[_Decoder, _Trace]:
    """Tries each integer input in each role. Names only choose which failure is reported."""
    specs = [spec for spec in program.inputs if spec.kind != "float"]
    lists = [spec for spec in specs if len(spec.shape) == 1]
    grids = [spec for spec in specs if len(spec.shape) == 2]
    failures: list[tuple[int, UnsupportedError]] = []
    # Positions come first: taken for a mask they would hide the first token and fail, and the reverse could pass.
    for roles in (["tokens"], ["tokens", "position"], ["tokens", "mask"], ["tokens", "position", "mask"]):
        for chosen in permutations(grids) if len(grids) == len(roles) else ():
            if any(spec.kind == "bool" and role != "mask" for spec, role in zip(chosen, roles, strict=True)):
                continue
            named = {spec.name: role for spec, role in zip(chosen, roles, strict=True)}
            decoder = _Decoder(program, sizes, chosen[0], named | {spec.name: "position" for spec in lists})
            new = min(context, 3)
            try:
                return decoder, decoder.trace(decoder.window(2, min(context - new, 5), new))
            except UnsupportedError as error:
                failures.append((sum(role in name for name, role in named.items()), error))
    if not failures:
        raise UnsupportedError(f"the inputs {[spec.name for spec in specs]} are not supported; a decoder takes {FORM}")
    raise max(failures, key=lambda failure: failure[0])[1]


def _trace_like(decoder: _Decoder, window: Window, first: _Trace) -> _Trace:
    trace = first if window == first.window else decoder.trace(window)
    if trace.operators != first.operators:
        pairs = zip(trace.operators, first.operators, strict=False)
        name = next((own.name for own, other in pairs if own != other), LOGITS_PORT)
        raise UnsupportedError(f"{name} is not supported here: it changes with the batch or the length")
    return trace


def _longest_context(decoder: _Decoder, first: _Trace, wanted: int) -> int:
    """Less than `wanted` where the graph ends earlier, as it does with a stored table of rotary angles."""
    works, fails, length = min(first.window.past + first.window.new, wanted), wanted + 1, wanted
    reason = None
    while works + 1 < fails:
        try:
            _trace_like(decoder, decoder.window(1, length - 1, 1), first)
            works = length
        except UnsupportedError as error:
            fails, reason = length, error
        length = (works + fails) // 2
    if reason:
        log.warning("the context is limited to %d positions, because beyond them %s", works, reason)
    return works


def _windows(decoder: _Decoder, context: int) -> Iterator[Window]:
    """They cover the context, and each shares a position with the one before."""
    step = max(min(MOST_NEW_TOKENS, MOST_MASK_ELEMENTS // context), 1)
    for start in range(0, context, step) if decoder.has_cache else ():
        past = max(start - 1, 0)
        yield decoder.window(1, past, min(start + step, context) - past)
    yield decoder.window(1, context - 1, 1)
