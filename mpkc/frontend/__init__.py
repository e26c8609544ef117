"""From a model's files to the Graph. Only this package imports onnx, torch or transformers."""

import json
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from mpkc import _runtime
from mpkc.errors import InputError, ModelFileError, UnsupportedError
from mpkc.frontend.program import Program
from mpkc.frontend.recognise.decoder import recognise_decoder
from mpkc.frontend.recognise.plain import recognise_plain
from mpkc.frontend.recognise.sizes import known_sizes
from mpkc.ir.graph import Graph

log = logging.getLogger("mpkc")

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")


@dataclass(frozen=True)
class Imported:
    graph: Graph
    stop_tokens: tuple[int, ...] = ()
    tokenizer_files: tuple[Path, ...] = ()


def import_model(
    model: str,
    max_context: int | None,
    dims: Mapping[str, int],
    example_shapes: Mapping[str, tuple[int, ...]],
    random_weights: bool,
) -> Imported:
    program, folder, own_context = _open(model, random_weights)
    sizes = known_sizes(program.inputs, dims, example_shapes)
    if all(spec.kind == "float" for spec in program.inputs):
        if max_context:
            log.warning("--max-context has no effect: the model takes no tokens")
        return Imported(recognise_plain(program, sizes))
    graph = recognise_decoder(program, sizes, max_context, own_context)
    files = tuple(folder / name for name in TOKENIZER_FILES if (folder / name).is_file())
    return Imported(graph, _stop_tokens(folder, graph.vocabulary), files)


def _open(model: str, random_weights: bool) -> tuple[Program, Path, int | None]:
    path = Path(model)
    is_file = path.suffix.lower() in (".onnx", ".pt2") and not path.is_dir()
    # Below a folder that exists, "owner/name" is a mistyped path, and nothing is downloaded for it.
    is_hub_name = not is_file and not path.parent.exists() and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model)
    if not path.exists() and not is_hub_name:
        raise ModelFileError(f"{model} doesn't exist; name an .onnx or .pt2 file, or a Hugging Face folder or hub name")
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
    for path in (folder / "generation_config.json", folder / "config.json"):
        try:
            found = json.loads(path.read_bytes()).get("eos_token_id") if path.is_file() else None
            if found is not None:
                tokens = {token for token in (found if isinstance(found, list) else [found]) if 0 <= token < vocabulary}
                if len(tokens) > _runtime.MAX_STOP_TOKENS:
                    raise UnsupportedError(f"{path} has more than {_runtime.MAX_STOP_TOKENS} end-of-text tokens")
                return tuple(sorted(tokens))
        except (ValueError, TypeError, AttributeError) as error:
            raise ModelFileError(f"can't read eos_token_id from {path}: {error}") from error
    return ()
