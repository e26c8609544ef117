"""Imports what `--draft` names, and fits it to its target."""

from dataclasses import replace
from pathlib import Path

from mpkc.errors import ModelFileError, UnsupportedError
from mpkc.frontend import Imported, import_model
from mpkc.frontend.drafters.editing import as_drafters, attentions_of, make_drafter, same_tokens
from mpkc.frontend.drafters.formats import DFlashConfig, read_head_config
from mpkc.frontend.drafters.options import DraftOptions
from mpkc.frontend.sources import HuggingFaceModel, find_model
from mpkc.ir.drafting import Drafter, Drafting
from mpkc.ir.graph import Graph

LOOKUP_TOKENS, DECODER_TOKENS = 15, 4


def find_drafter(model: str, options: DraftOptions) -> Path | HuggingFaceModel | None:
    """Returns the files that hold the drafter's weights, if it has any. `model` names the target."""
    if options.source == "lookup":
        return None
    if options.source == "mtp":
        found = find_model(model, options.random_weights)
        if isinstance(found, Path):
            raise UnsupportedError("--draft mtp needs the model's Hugging Face folder; an export leaves that head out")
        return found
    try:
        return find_model(options.source, options.random_weights)
    except ModelFileError as error:
        raise ModelFileError(f"--draft takes lookup, mtp or a model, and {error}") from error


def import_drafter(
    found: Path | HuggingFaceModel | None, target: Imported, options: DraftOptions
) -> tuple[Graph, Drafter]:
    """Also returns the target's graph, with whatever the drafter needs of it."""
    graph = target.graph
    if not graph.is_decoder:
        raise UnsupportedError("--draft speeds up decoders, and this model is not one")
    if graph.dtype == "fp32":
        raise UnsupportedError("--draft needs --dtype bf16 or fp16")
    if graph.is_one_token:
        raise UnsupportedError("--draft needs steps of several tokens, and this model's recurrence takes one at a time")
    if max(options.branches, default=1) > 1:
        _require_tree_support(graph, "the model")
    if not found:
        return graph, Drafter(Drafting("lookup", options.chain_or_tree(LOOKUP_TOKENS)))

    graph, drafter = _with_weights(found, target, options)
    assert drafter.draft
    if drafter.drafting.is_tree:
        _require_tree_support(drafter.draft, f"the drafter {options.source}")
    has_window = any(attention.window for attention in attentions_of(drafter.draft))
    return replace(graph, keeps_all_pages=has_window), drafter


def _with_weights(found: Path | HuggingFaceModel, target: Imported, options: DraftOptions) -> tuple[Graph, Drafter]:
    if isinstance(found, Path):
        return target.graph, _import_decoder(target, options)
    if options.source == "mtp":
        from mpkc.frontend.drafters.heads import import_mtp

        return import_mtp(found.folder, target.graph, options)
    if config := read_head_config(found.folder, options.source):
        from mpkc.frontend.drafters.heads import import_dflash, import_eagle3

        if isinstance(config, DFlashConfig):
            return import_dflash(found.folder, config, target.graph, options)
        return import_eagle3(found.folder, config, target.graph, options)
    return target.graph, _import_decoder(target, options)


def _import_decoder(target: Imported, options: DraftOptions) -> Drafter:
    name, context, dtype = options.source, target.graph.max_context, target.graph.dtype
    try:
        imported = import_model(name, context, {}, {}, options.random_weights, dtype, options.quantize)
    except UnsupportedError as error:
        raise UnsupportedError(f"the drafter {name} can't be compiled: {error}") from error
    if not imported.graph.is_decoder or imported.graph.is_recurrent:
        raise UnsupportedError(f"the drafter {name} must be a decoder without a recurrent state")
    graph = as_drafters(same_tokens(imported, target, name))
    return make_drafter(Drafting("decoder", options.chain_or_tree(DECODER_TOKENS)), graph, target.graph.vocabulary)


def _require_tree_support(graph: Graph, name: str) -> None:
    """A tree's tokens lie at other places of the cache than their positions, and a state follows only one path."""
    attentions = attentions_of(graph)
    obstacles = {
        "a recurrent state": graph.is_recurrent,
        "a sliding window": any(attention.window for attention in attentions),
        "ALiBi": any(attention.slopes for attention in attentions),
    }
    if obstacle := next((obstacle for obstacle, found in obstacles.items() if found), None):
        raise UnsupportedError(f"{name} has {obstacle}, so it takes --draft-tokens in place of --draft-tree")
