"""Reads the configs of DFlash and EAGLE-3 heads, in their authors' formats and in that of `speculators`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from mpkc.errors import ModelFileError, UnsupportedError
from mpkc.frontend.huggingface.model_configs import CONFIG
from mpkc.support.files import read_json_object

T = TypeVar("T")

EAGLE3_TOKENS = 3
_OTHER_KINDS = ("eagle", "medusa", "speculator", "draft", "assistant", "dspark")


@dataclass(frozen=True)
class HeadConfig:
    layers: dict[str, Any]  # This is the transformers config of the head's own layers.
    taps: tuple[int, ...] | None  # The head reads the residual stream before these layers of the target.
    tap_width: int | None
    draft_vocabulary: int | None
    tokens: int  # This is the length of its own chain.


@dataclass(frozen=True)
class DFlashConfig(HeadConfig):
    block: int
    mask_token: int
    first_block_row: int  # This row of the block proposes the first draft.
    target_layers: int | None


@dataclass(frozen=True)
class Eagle3Config(HeadConfig):
    norm_before_residual: bool
    norm_before_fc: bool
    norms_each_tap: bool
    feeds_back_normed: bool
    head_skips_norm: bool


class _Fields:
    """Gives the fields of a config with their types checked. A null counts as absent."""

    def __init__(self, fields: Mapping[str, Any], path: Path) -> None:
        self.fields, self.path = fields, path

    def get(self, key: str, kind: type[T]) -> T | None:
        value = self.fields.get(key)
        if value is not None and type(value) is not kind:
            raise ModelFileError(f"{key} in {self.path} must be of the type {kind.__name__}, not {value!r}")
        return value

    def require(self, key: str, kind: type[T]) -> T:
        if (value := self.get(key, kind)) is None:
            raise ModelFileError(f"{self.path} lacks {key}, which this drafter needs")
        return value

    def flag(self, key: str) -> bool:
        return bool(self.get(key, bool))

    def section(self, key: str) -> "_Fields":
        return _Fields(self.get(key, dict) or {}, self.path)

    def taps(self, key: str, offset: int = 0) -> tuple[int, ...] | None:
        """`offset` is 1 for a key whose numbers mean "after that layer"."""
        numbers = self.get(key, list)
        if numbers is not None and (not numbers or not all(type(number) is int for number in numbers)):
            raise ModelFileError(f"{key} in {self.path} must be a list of layer numbers")
        return tuple(number + offset for number in numbers) if numbers else None


def read_head_config(folder: Path, name: str) -> DFlashConfig | Eagle3Config | None:
    """Returns None for a plain decoder."""
    path = folder / CONFIG
    if not path.is_file():
        return None
    config = _Fields(read_json_object(path), path)
    architectures = " ".join(map(str, config.get("architectures", list) or ()))
    kind = config.get("speculators_model_type", str)
    if kind == "dflash" or (not kind and architectures == "DFlashDraftModel"):
        return _dflash(config, is_speculators=bool(kind))
    # EAGLE-3's authors name the class of the target, and only the size of its own vocabulary gives the head away.
    is_unnamed = "draft_vocab_size" in config.fields and architectures == "LlamaForCausalLM"
    if kind == "eagle3" or (not kind and ("eagle3" in architectures.lower() or is_unnamed)):
        return _eagle3(config, is_speculators=bool(kind))
    if kind or any(word in architectures.lower() for word in _OTHER_KINDS) or "medusa_num_heads" in config.fields:
        raise UnsupportedError(
            f"{name} is a drafter of the kind '{kind or architectures or 'Medusa'}'; "
            "--draft takes lookup, mtp, a smaller decoder, DFlash or EAGLE-3"
        )
    return None


def _common(config: _Fields, is_speculators: bool, own_tokens: int) -> dict[str, Any]:
    methods = config.section("speculators_config").get("proposal_methods", list) or [{}]
    first = _Fields(methods[0] if isinstance(methods[0], dict) else {}, config.path)
    return {
        "layers": config.require("transformer_layer_config", dict) if is_speculators else dict(config.fields),
        "tap_width": config.get("target_hidden_size", int),
        "draft_vocabulary": config.get("draft_vocab_size", int),
        "tokens": max(first.get("speculative_tokens", int) or own_tokens, 1),
    }


def _dflash(config: _Fields, is_speculators: bool) -> DFlashConfig:
    section = config if is_speculators else config.section("dflash_config")
    block = section.get("block_size", int) or config.require("block_size", int)
    first_row = 0 if section.flag("sample_from_anchor") else 1
    key, offset = ("aux_hidden_state_layer_ids", 0) if is_speculators else ("target_layer_ids", 1)
    section.require(key, list)
    return DFlashConfig(
        **_common(config, is_speculators, block - first_row),
        taps=section.taps(key, offset),
        block=block,
        mask_token=section.require("mask_token_id", int),
        first_block_row=first_row,
        target_layers=config.get("num_target_layers", int),
    )


def _eagle3(config: _Fields, is_speculators: bool) -> Eagle3Config:
    key = "eagle_aux_hidden_state_layer_ids"
    return Eagle3Config(
        **_common(config, is_speculators, EAGLE3_TOKENS),
        taps=config.taps(key) or config.section("eagle_config").taps(key, 1),
        norm_before_residual=config.flag("norm_before_residual"),
        norm_before_fc=config.flag("norm_before_fc"),
        norms_each_tap=config.flag("fc_norm"),
        # The two formats give this key different meanings.
        feeds_back_normed=is_speculators and config.flag("norm_output"),
        head_skips_norm=not is_speculators and config.get("norm_output", bool) is False,
    )
