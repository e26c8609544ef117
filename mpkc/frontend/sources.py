"""Opens what the user names: an .onnx or .pt2 file, or a Hugging Face folder or hub name."""

import json
import logging
import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from mpkc import _runtime
from mpkc.errors import InputError, ModelFileError, UnsupportedError
from mpkc.files import refuse_lfs_pointer
from mpkc.frontend.program import Program

log = logging.getLogger("mpkc")

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")


@dataclass(frozen=True)
class Source:
    """A model's graph, and what the files around it say about the model."""

    program: Program
    folder: Path
    max_context: int | None = None  # the context that the model was made for, if a config gives it

    @property
    def tokenizer_files(self) -> tuple[Path, ...]:
        return tuple(self.folder / name for name in TOKENIZER_FILES if (self.folder / name).is_file())

    def stop_tokens(self, vocabulary: int) -> tuple[int, ...]:
        return _stop_tokens(self.folder, vocabulary)


def open_source(model: str, random_weights: bool) -> Source:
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

        return Source(import_onnx(path), path.parent)
    if is_file:
        from mpkc.frontend.pt2 import import_pt2

        return Source(import_pt2(path), path.parent)
    if path.is_file() and path.name != "config.json":
        raise InputError(f"{model} is not an .onnx or .pt2 file; export it with torch.onnx.export or torch.export.save")
    if not find_spec("torch") or not find_spec("transformers"):
        raise UnsupportedError("a Hugging Face model needs torch and transformers; install mpkc's [huggingface] extra")
    from mpkc.frontend.huggingface import download, import_huggingface

    folder = download(model, not random_weights) if is_hub_name else path if path.is_dir() else path.parent
    program, own_context = import_huggingface(folder, random_weights)
    return Source(program, folder, own_context)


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
