"""Turns a model's files into the Graph. Only this package and `backend` import onnx, torch or transformers."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from mpkc.errors import UnsupportedError
from mpkc.frontend.decoder.moe.recognise import RoutingError, with_experts
from mpkc.frontend.decoder.recognise import FixedLengthError, NoLogitsError, recognise_decoder
from mpkc.frontend.decoder.signature import Signature
from mpkc.frontend.general.program import lower_general
from mpkc.frontend.huggingface.graph_cache import cached_graph
from mpkc.frontend.quantised.rounding import Rounding, in_stored_order
from mpkc.frontend.rows.recognise import recognise_plain
from mpkc.frontend.sources import HuggingFaceModel, ModelFiles, Source, find_model, open_found
from mpkc.frontend.trace.folded_weights import noting_folds, pin_weights
from mpkc.frontend.trace.node import Node
from mpkc.frontend.trace.program import Program
from mpkc.frontend.trace.sizes import Dims, how_to_fix, require_exported_for, size_sets
from mpkc.frontend.trace.tracer import Tracer
from mpkc.ir.graph import Graph
from mpkc.ir.quantisation import Quantize
from mpkc.ir.rewrite import map_pieces
from mpkc.support.collector import rare_collections

log = logging.getLogger("mpkc")

AS_GENERAL = "Without its cache, the model may compile as a general program: give --dim, not --max-context"


@dataclass(frozen=True)
class Imported:
    # This gives the program, and its signature if it is a decoder. For a cached graph, it imports the model again.
    traced: Callable[[], tuple[Program, Signature | None]]
    sizes: list[dict[str, int]]  # It has each combination of the sizes that the user gave.
    graphs: tuple[Graph, ...]  # A general program has one for each set of sizes.
    stop_tokens: tuple[int, ...] = ()
    tokenizer_files: tuple[Path, ...] = ()
    notes: tuple[str, ...] = ()
    rounding: Rounding | None = None

    @property
    def graph(self) -> Graph:
        return self.graphs[0]

    @property
    def program(self) -> Program:
        return self.traced()[0]

    @property
    def signature(self) -> Signature | None:
        return self.traced()[1]


@rare_collections()
def import_model(
    model: str,
    max_context: int | None,
    dims: Dims,
    example_shapes: Mapping[str, tuple[int, ...]],
    random_weights: bool,
    dtype: str | None = None,
    quantize: Quantize | None = None,
) -> Imported:
    return _finished(_import_model(model, max_context, dims, example_shapes, random_weights, dtype), quantize)


@rare_collections()
def import_program(program: Program, max_context: int, dtype: str, quantize: Quantize | None) -> Graph:
    """Imports a decoder that has no files of its own."""
    return _finished(_import_source(Source((), program=program), max_context, {}, {}, dtype), quantize).graph


def _finished(imported: Imported, quantize: Quantize | None) -> Imported:
    imported = replace(imported, graphs=tuple(map(in_stored_order, imported.graphs)))
    return _rounded(imported, Rounding.of(quantize, imported.graphs)) if quantize else imported


def _rounded(imported: Imported, rounding: Rounding) -> Imported:
    """The program gets the rounded weights too, so that `verify` compares with the dequantised model."""

    def traced() -> tuple[Program, Signature | None]:
        original, signature = imported.traced()

        def trace(t: Tracer, inputs: Sequence[Node]) -> list[Node]:
            t.substitutes = rounding.substitutes
            return original.trace(t, inputs)

        program = replace(original, trace=trace)
        return program, signature and replace(signature, program=program)

    graphs = tuple(in_stored_order(map_pieces(graph, rounding.substitute)) for graph in imported.graphs)
    return replace(imported, traced=traced, graphs=graphs, rounding=rounding)


def _import_model(
    model: str,
    max_context: int | None,
    dims: Dims,
    example_shapes: Mapping[str, tuple[int, ...]],
    random_weights: bool,
    dtype: str | None,
) -> Imported:
    found = find_model(model, random_weights)

    @cache
    def in_full() -> Imported:
        return _import_source(open_found(found, random_weights), max_context, dims, example_shapes, dtype)

    if not isinstance(found, HuggingFaceModel) or found.adapter or dims or example_shapes:
        return in_full()
    # A Hugging Face model is a decoder, or is refused.
    graph = cached_graph(found.folder, random_weights, (max_context, dtype), lambda: in_full().graph)
    if in_full.cache_info().currsize:
        return in_full()
    files = ModelFiles((found.folder,))
    stop_tokens = files.stop_tokens(graph.vocabulary)
    return Imported(lambda: in_full().traced(), [{}], (graph,), stop_tokens, files.tokenizer_files)


def _import_source(
    source: Source,
    max_context: int | None,
    dims: Dims,
    example_shapes: Mapping[str, tuple[int, ...]],
    dtype: str | None,
) -> Imported:
    program = source.program
    sets = size_sets(program, dims, example_shapes)
    missing, takes_tokens = how_to_fix(program, sets[0]), any(spec.kind != "float" for spec in program.inputs)
    # A decoder or a graph of rows takes any sizes, so a general program is the last resort.
    try:
        if takes_tokens:
            return _as_decoder(source, sets, max_context, dtype)
        if max_context:
            log.warning("--max-context has no effect: the model takes no tokens")
        # With its sizes known, a general program runs generic tasks on all workers.
        return _as_rows(program, sets, dtype, is_only_way=bool(missing))
    except UnsupportedError as error:
        if isinstance(error, FixedLengthError) or not program.is_exported_by_user:
            raise
        if program.cache_flag:
            raise UnsupportedError(
                f"only a decoder may branch on the input '{program.cache_flag}', and {error}"
            ) from None
        if takes_tokens and (max_context or (missing and program.has_cache)):
            raise error if isinstance(error, RoutingError) else UnsupportedError(f"{error}. {AS_GENERAL}") from None
        reason, may_be_decoder = str(error), takes_tokens and not isinstance(error, NoLogitsError)
    kind = "decoder" if takes_tokens else "graph of rows"
    if missing:
        raise UnsupportedError(f"{missing}. A {kind} would need none, but {reason}")
    try:
        general = _as_general(program, sets, dtype)
    except UnsupportedError as error:
        if not may_be_decoder or str(error) == reason:
            raise
        raise UnsupportedError(f"as a decoder, {reason}. As a general program, {error}") from error
    if may_be_decoder:
        log.warning("the model is compiled as a general program, which can't generate; as a decoder, %s", reason)
    return replace(general, notes=(f"as a {kind}, {reason}",))


def _as_decoder(source: Source, sets: list[dict[str, int]], max_context: int | None, dtype: str | None) -> Imported:
    program, folded = noting_folds(source.program)
    decoder = recognise_decoder(with_experts(program), sets[0], max_context, source.max_context, dtype)
    # With all its sizes known, such a model also runs as a general program, whose caller passes the state.
    may_be_general = program.is_exported_by_user and not max_context and not how_to_fix(program, sets[0])
    if decoder.signature.states and may_be_general:
        raise UnsupportedError("it has a recurrent state, which it keeps by itself only with --max-context")
    graph, signature = pin_weights(decoder.graph, folded), replace(decoder.signature, program=source.program)
    stop_tokens = source.stop_tokens(graph.vocabulary)
    return Imported(lambda: (source.program, signature), sets, (graph,), stop_tokens, source.tokenizer_files)


def _as_rows(program: Program, sets: list[dict[str, int]], dtype: str | None, is_only_way: bool) -> Imported:
    require_exported_for(program, sets)
    noting, folded = noting_folds(program)
    graphs = {recognise_plain(with_experts(noting), sizes, dtype, is_only_way) for sizes in sets}
    if len(graphs) > 1:
        raise UnsupportedError("what it does to a row depends on its sizes")
    return Imported(lambda: (program, None), sets, (pin_weights(graphs.pop(), folded),))


def _as_general(program: Program, sets: list[dict[str, int]], dtype: str | None) -> Imported:
    require_exported_for(program, sets)
    noting, folded = noting_folds(program)
    graphs: list[Graph] = []
    for sizes in sets:
        graphs.append(lower_general(noting, sizes, graphs[0].dtype if graphs else dtype))
    return Imported(lambda: (program, None), sets, tuple(pin_weights(graph, folded) for graph in graphs))
