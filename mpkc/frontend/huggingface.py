"""Imports a Hugging Face decoder. It is exported without weights, which are then bound from its safetensors."""

import logging
import sys
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import transformers

from mpkc.errors import ModelFileError, UnsupportedError, first_line
from mpkc.files import read_text
from mpkc.frontend.checkpoint import as_loaded, read_checkpoint
from mpkc.frontend.fx import dtype_of, import_exported
from mpkc.frontend.program import Program
from mpkc.ir.values import Weight

log = logging.getLogger("mpkc")


def download(name: str, with_weights: bool) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    patterns = ["*.json", "*.jinja", "tokenizer.model", *(["model*.safetensors"] if with_weights else [])]
    silences = not sys.stderr.isatty() and not are_progress_bars_disabled()
    try:
        if silences:
            disable_progress_bars()
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception as error:  # of the hub, the network or the disk
        raise ModelFileError(
            f"{name} is neither a file nor a folder, and the Hugging Face hub didn't give it: {first_line(error)}"
        ) from error
    finally:
        if silences:
            enable_progress_bars()


def import_huggingface(folder: Path, random_weights: bool) -> tuple[Program, int | None]:
    """Also returns the context that the model was made for."""
    if not (folder / "config.json").is_file():
        raise ModelFileError(f"{folder} has no config.json; name a Hugging Face folder, or an .onnx or .pt2 file")
    checkpoint = None if random_weights else read_checkpoint(folder)
    try:
        config = _read_config(folder)
    except Exception as error:  # transformers raises many kinds
        raise ModelFileError(f"transformers can't read {folder / 'config.json'}: {first_line(error)}") from error
    if getattr(config, "quantization_config", None):
        raise UnsupportedError(f"{folder} is quantized; use the model's bf16 or fp16 weights")
    try:
        model = _without_weights(config)
    except Exception as error:
        raise UnsupportedError(f"transformers can't build {folder} as a decoder: {first_line(error)}") from error
    stored = as_loaded(model, checkpoint or {})
    weights = _bind(model, stored, folder)
    log.info("exporting %s", type(model).__name__)
    try:
        exported = _export(model)
    except Exception as error:
        raise UnsupportedError(f"torch.export failed on {type(model).__name__}: {first_line(error)}") from error
    program = import_exported(exported, lambda name: weights.get(name.removeprefix("model.")))
    # Only now, because a model that isn't supported often has other names in its files too.
    if checkpoint is not None and (missing := [name for name, weight in weights.items() if weight.source is None]):
        raise ModelFileError(f"the safetensors in {folder} have no floating-point tensor '{missing[0]}'")
    if unused := sorted(weight.name for weight in set(stored.values()) - set(weights.values())):
        log.warning("the model has no use for %d stored tensors, such as '%s'", len(unused), unused[0])
    return program, getattr(config, "max_position_embeddings", None)


def _read_config(folder: Path) -> Any:
    """From a copy, because transformers takes no byte-order mark."""
    with tempfile.TemporaryDirectory() as clean:
        Path(clean, "config.json").write_text(read_text(folder / "config.json"), encoding="utf-8")
        try:
            return transformers.AutoConfig.from_pretrained(clean, trust_remote_code=False)
        except Exception as error:
            raise ValueError(str(error).replace(clean, str(folder))) from error


def _without_weights(config: Any) -> Any:
    """Parameters are on the meta device. Buffers are real, because the graph computes rotary angles from them."""

    def to_meta(module: Any, name: str, parameter: Any) -> Any:
        return None if parameter is None or parameter.is_meta else torch.nn.Parameter(parameter.to("meta"), False)

    with torch.nn.modules.module.register_module_parameter_registration_hook(to_meta):
        # Eager attention is the model's definition. The default silently leaves out a soft cap.
        options = {"dtype": config.dtype or torch.float32, "attn_implementation": "eager", "trust_remote_code": False}
        model = transformers.AutoModelForCausalLM.from_config(config, **options).eval()
    # Eager experts are a loop over those in use, which can't be exported, and the default takes only some types.
    model.set_experts_implementation("batched_mm")
    return model


def _bind(model: Any, by_name: dict[str, Weight], folder: Path) -> dict[str, Weight]:
    """The weight behind each name of the model. One that isn't stored has no source."""
    tensors = model.state_dict(keep_vars=True)
    tied = defaultdict(list)
    for name, tensor in tensors.items():
        tied[id(tensor)].append(name)
    weights = {}
    for name, tensor in tensors.items():
        names, shape = tied[id(tensor)], tuple(tensor.shape)
        spellings = [s for own in (name, *names) for s in (own, own.removeprefix(f"{model.base_model_prefix}."))]
        if found := next((by_name[s] for s in spellings if s in by_name), None):
            if found.shape != shape:
                raise ModelFileError(
                    f"in {folder}, '{name}' is {list(found.shape)}, and config.json makes it {list(shape)}"
                )
            weights[name] = found
        elif tensor.is_meta:
            weights[name] = Weight(names[0], shape, dtype_of(tensor), None)
    return weights


class _Step(torch.nn.Module):  # type: ignore[misc]
    """One call of a decoder, with its cache as plain tensors."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Any, attention_mask: Any, position_ids: Any, past: list[Any]) -> list[Any]:
        # Made without a config, the cache keeps every position, and only the mask says which are seen.
        cache = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        given = {"attention_mask": attention_mask, "position_ids": position_ids, "past_key_values": cache}
        logits = self.model(input_ids=input_ids, use_cache=True, **given).logits
        return [logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))]


def _export(model: Any) -> Any:
    # Each parameter becomes one zero seen through its shape. On the meta device the constants that the model makes
    # while it runs would have no values either.
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(
                module, name, torch.nn.Parameter(torch.zeros((), dtype=parameter.dtype).expand(parameter.shape), False)
            )
    # Sizes of 0 and 1 would be fixed.
    batch, new, old = 2, 3, 5
    # A config doesn't always say what the cache holds, so the model runs once without values.
    with torch.no_grad(), torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        ids = torch.zeros(batch, old, dtype=torch.int64)
        shapes = [tensor.shape for tensor in _Step(model)(ids, torch.ones_like(ids), ids, [])[1:]]
    past = [torch.zeros(shape, dtype=model.dtype) for shape in shapes]
    ids, mask = torch.zeros(batch, new, dtype=torch.int64), torch.ones(batch, old + new, dtype=torch.int64)
    positions = torch.arange(old, old + new).repeat(batch, 1)
    free = torch.export.Dim.DYNAMIC
    sizes = [*[{0: free, 1: free}] * 3, [{0: free, 2: free}] * len(past)]
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        return torch.export.export(_Step(model), (ids, mask, positions, past), dynamic_shapes=tuple(sizes))
