"""Reads the files beside tokenizer.json: added tokens, named special tokens and the chat template."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from mpkc.errors import MpkcError
from mpkc.support.files import read_json_object, read_text

TOKENIZER = "tokenizer.json"
CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS_MAP = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
CHAT_TEMPLATE = "chat_template.jinja"
PUBLISHED_FILES = (TOKENIZER, CONFIG, SPECIAL_TOKENS_MAP, ADDED_TOKENS, CHAT_TEMPLATE)
# The compiler writes this file. It holds the named tokens that the others leave to transformers' tokenizer class.
CLASS_DEFAULTS = "tokenizer_defaults.json"

STANDARD_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
CLASSES_WITHOUT_DEFAULTS = ("PreTrainedTokenizerFast", "PreTrainedTokenizer", "TokenizersBackend")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class TokenizerConfig:
    tokenizer_class: str | None
    added_tokens: dict[int, AddedToken]
    special_tokens: list[AddedToken]  # This has both the named tokens and those that are only listed.
    named_tokens: dict[str, str | None]  # None says that the tokenizer has no such token.
    class_defaults: dict[str, str | None]
    chat_template: str | None

    @property
    def unknown_names(self) -> list[str]:
        """Returns the standard names, such as bos_token, that only transformers' tokenizer class can resolve."""
        if self.tokenizer_class in CLASSES_WITHOUT_DEFAULTS:
            return []
        return [name for name in STANDARD_NAMES if name not in self.class_defaults | self.named_tokens]

    @property
    def template_variables(self) -> dict[str, str]:
        return {name: token for name, token in (self.class_defaults | self.named_tokens).items() if token is not None}


def read_config(paths: Iterable[Path], error_class: type[MpkcError]) -> TokenizerConfig:
    """The files are told apart by their names, and have the precedence that transformers gives them."""
    files = {path.name: path for path in paths if path.is_file()}

    def read(name: str) -> dict[str, Any]:
        return read_json_object(files[name], error_class) if name in files else {}

    config = read(CONFIG)
    try:
        # added_tokens_decoder superseded two older files, which may still lie beside it with stale contents.
        has_current_layout = "added_tokens_decoder" in config
        if not has_current_layout:
            config |= read(SPECIAL_TOKENS_MAP)
        named, listed = _special_tokens(config)
        special = [_added_token(token, special=True) for token in [*named.values(), *listed] if token]
        if has_current_layout:
            added = {int(index): _added_token(token) for index, token in config["added_tokens_decoder"].items()}
        else:
            added = {int(index): _added_token(token) for token, index in read(ADDED_TOKENS).items()}
            special_by_content = {token.content: token for token in special}
            added = {index: special_by_content.get(token.content, token) for index, token in added.items()}
        contents = {name: _added_token(token).content if token else None for name, token in named.items()}
        template = _chat_template(files, config)
        return TokenizerConfig(config.get("tokenizer_class"), added, special, contents, read(CLASS_DEFAULTS), template)
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        folder = next(iter(files.values())).parent
        raise error_class(f"the tokenizer's configuration in {folder} is damaged: {error}") from error


def _special_tokens(config: Mapping[str, Any]) -> tuple[dict[str, Any], list[Any]]:
    """Returns the tokens that have a name, and those that are only listed."""
    named = {name: config[name] for name in STANDARD_NAMES if name in config}
    named |= {name: token for name, token in config.items() if name.endswith("_token") and _is_token(token)}
    listed: list[Any] = []
    for key in ("additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens"):
        tokens = config.get(key) or []
        if isinstance(tokens, dict):
            named |= tokens
        else:
            listed += tokens
    return named, listed


def _is_token(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, dict) and "content" in value)


def _added_token(token: str | Mapping[str, Any], **overrides: bool) -> AddedToken:
    fields: Mapping[str, Any] = {"content": token} if isinstance(token, str) else token
    flags = {flag: fields[flag] for flag in _FLAGS if flag in fields}
    return AddedToken(fields["content"], **flags | overrides)


def _chat_template(files: Mapping[str, Path], config: Mapping[str, Any]) -> str | None:
    template = read_text(files[CHAT_TEMPLATE]) if CHAT_TEMPLATE in files else config.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}
    if isinstance(template, dict):
        template = template.get("default")
    if not isinstance(template, str | None):
        raise TypeError("chat_template is not text")
    return template
