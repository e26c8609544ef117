"""From a model's files to the Graph. Only this package and `backend` import onnx, torch or transformers."""

import json
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from mpkc import _runtime
from mpkc.errors import InputError, ModelFileError, UnsupportedError
from mpkc.files import refuse_lfs_pointer
from mpkc.frontend.general.program import lower_general
from mpkc.frontend.program import Program
from mpkc.frontend.recognise.decoder import FixedLengthError, NoLogitsError, recognise_decoder
from mpkc.frontend.recognise.plain import recognise_plain
from mpkc.frontend.recognise.signature import Signature
from mpkc.frontend.recognise.sparse import RoutingError, with_experts
from mpkc.frontend.sizes import Dims, how_to_fix, size_sets
from mpkc.ir.graph import Graph

log = logging.getLogger("mpkc")

AS_GENERAL = "An .onnx or .pt2 export without a cache may compile as a general program: give --dim, not --max-context"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")


@dataclass(frozen=True)
class Imported:
    program: Program
    sizes: list[dict[str, int]]  # each combination of those that the user gave
    graphs: tuple[Graph, ...]  # a general program has one for each set of sizes
    signature: Signature | None = None  # of a decoder
    stop_tokens: tuple[int, ...] = ()
    tokenizer_files: tuple[Path, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def graph(self) -> Graph:
        return self.graphs[0]


def import_model(
    model: str,
    max_context: int | None,
    dims: Dims,
    example_shapes: Mapping[str, tuple[int, ...]],
    random_weights: bool,
    dtype: str | None = None,
) -> Imported:
    program, folder, own_context = _open(model, random_weights)
    sets, exact = size_sets(program, dims, example_shapes), dtype == "fp32"
    missing, takes_tokens = how_to_fix(program, sets[0]), any(spec.kind != "float" for spec in program.inputs)
    # A decoder or a graph of rows takes any sizes, so a general program is the last resort.
    try:
        if takes_tokens:
            decoder = recognise_decoder(with_experts(program), sets[0], max_context, own_context, exact)
            files = tuple(folder / name for name in TOKENIZER_FILES if (folder / name).is_file())
            stop_tokens = _stop_tokens(folder, decoder.graph.vocabulary)
            signature = replace(decoder.signature, program=program)
            return Imported(program, sets, (decoder.graph,), signature, stop_tokens, files)
        if max_context:
            log.warning("--max-context has no effect: the model takes no tokens")
        # With its sizes known, a general program runs generic tasks on all workers, and keeps more digits.
        graphs = {recognise_plain(with_experts(program), sizes, exact, is_only_way=bool(missing)) for sizes in sets}
        if len(graphs) == 1:
            return Imported(program, sets, tuple(graphs))
        reason, may_be_decoder = "what it does to a row depends on its sizes", False
    except UnsupportedError as error:
        if isinstance(error, FixedLengthError):
            raise
        if takes_tokens and (max_context or (missing and program.has_cache)):
            raise error if isinstance(error, RoutingError) else UnsupportedError(f"{error}. {AS_GENERAL}") from None
        reason, may_be_decoder = str(error), takes_tokens and not isinstance(error, NoLogitsError)
    kind = "decoder" if takes_tokens else "graph of rows"
    if missing:
        raise UnsupportedError(f"{missing}. A {kind} would need none, but {reason}")
    try:
        general = tuple(lower_general(program, sizes, dtype) for sizes in sets)
    except UnsupportedError as error:
        if not may_be_decoder or str(error) == reason:
            raise
        raise UnsupportedError(f"as a decoder, {reason}. As a general program, {error}") from error
    if may_be_decoder:
        log.warning("the model is compiled as a general program, which can't generate; as a decoder, %s", reason)
    return Imported(program, sets, general, notes=(f"as a {kind}, {reason}",))


def _open(model: str, random_weights: bool) -> tuple[Program, Path, int | None]:
    path = Path(model)
    is_file = path.suffix.lower() in (".onnx", ".pt2") and not path.is_dir()
    # Below a folder that exists, "owner/name" is a mistyped path, and nothing is downloaded for it.
    is_hub_name = not is_file and not path.parent.exists() and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model)
    if not path.exists() and not is_hub_name:
        raise ModelFileError(f"{model} doesn't exist; name an .onnx or .pt2 file, or a Hugging Face folder or hub name")
    if is_file and not path.is_file():
        raise ModelFileError(f"{model} is not a plain file; save the model to one")
    if not is_hub_name:  # whose download has a bar of its own
        log.info("reading %s", model)
    refuse_lfs_pointer(path)
    if is_file and path.suffix.lower() == ".onnx":
        from mpkc.frontend.onnx import import_onnx

        return import_onnx(path), path.parent, None
    if is_file:
        from mpkc.frontend.pt2 import import_pt2

        return import_pt2(path), path.parent, None
    if path.is_file() and path.name != "config.json":
        raise InputError(f"{model} is not an .onnx or .pt2 file; export it with torch.onnx.export or torch.export.save")
    if not find_spec("torch") or not find_spec("transformers"):
        raise UnsupportedError("a Hugging Face model needs torch and transformers; install mpkc's [huggingface] extra")
    from mpkc.frontend.huggingface import download, import_huggingface

    folder = download(model, not random_weights) if is_hub_name else path if path.is_dir() else path.parent
    program, own_context = import_huggingface(folder, random_weights)
    return program, folder, own_context


def _stop_tokens(folder: Path, vocabulary: int) -> tuple[int, ...]:
    """The end-of-text tokens, which no graph holds."""
    for path in (folder / "generation_config.json", folder / "config.json", folder / "genai_config.json"):
        try:
            config = json.loads(path.read_bytes()) if path.is_file() else {}
            found = (config.get("model", {}) if path.name.startswith("genai") else config).get("eos_token_id")
            if found is not None:
                tokens = {token for token in (found if isinstance(found, list) else [found]) if 0 <= token < vocabulary}
                if len(tokens) > _runtime.MAX_STOP_TOKENS:
                    raise UnsupportedError(f"{path} has more than {_runtime.MAX_STOP_TOKENS} end-of-text tokens")
                return tuple(sorted(tokens))
        except (ValueError, TypeError, AttributeError) as error:
            raise ModelFileError(f"can't read eos_token_id from {path}: {error}") from error
    return ()
