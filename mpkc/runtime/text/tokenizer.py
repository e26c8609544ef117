"""Loads a model's tokenizer from its tokenizer.json, with the tokens that the files beside it add."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from mpkc.errors import ArtifactError, InputError, MpkcError, first_line
from mpkc.runtime.text.config import CLASS_DEFAULTS, PUBLISHED_FILES, TOKENIZER, TokenizerConfig, read_config
from mpkc.runtime.text.detokenizer import Detokenizer, Vocabulary
from mpkc.support.files import read_text, refuse_lfs_pointer


class Tokenizer:
    def __init__(self, path: Path, config: TokenizerConfig, error_class: type[MpkcError] = ArtifactError) -> None:
        self.path = path
        self.config = config
        refuse_lfs_pointer(path, error_class)
        try:
            serialized = read_text(path)
            self._backend = tokenizers.Tokenizer.from_str(serialized)
        except Exception as error:  # The library raises nothing more exact.
            raise error_class(f"{path} is damaged: {error}") from error
        self._backend.no_truncation()
        self._backend.no_padding()
        _add_configured_tokens(self._backend, config)
        self._vocabulary = Vocabulary(self._backend, json.loads(serialized).get("decoder"))

    @staticmethod
    def from_folder(folder: Path) -> "Tokenizer | None":
        """Returns None if the folder has no tokenizer.json."""
        if not (folder / TOKENIZER).exists():
            return None
        config = read_config((folder / name for name in (*PUBLISHED_FILES, CLASS_DEFAULTS)), ArtifactError)
        return Tokenizer(folder / TOKENIZER, config)

    def token_id(self, token: str) -> int | None:
        token_id: int | None = self._backend.token_to_id(token)
        return token_id

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The text of a chat template already holds its special tokens, so none should be added to it."""
        if any("\ud800" <= character <= "\udfff" for character in text):
            raise InputError("the prompt is not valid Unicode")
        try:
            return list(self._backend.encode(text, add_special_tokens=add_special_tokens).ids)
        except Exception as error:  # A tokenizer without an unknown token fails on text outside its vocabulary.
            raise InputError(f"the tokenizer can't encode the prompt: {first_line(error)}") from error

    def detokenizer(self, prompt: Sequence[int] = ()) -> Detokenizer:
        """Starts a stream of the text that further tokens add to `prompt`."""
        return Detokenizer(self._vocabulary, prompt)

    def decode(self, tokens: Iterable[int], prompt: Sequence[int] = ()) -> str:
        """Returns the text that `tokens` add to `prompt`, without special tokens."""
        return self.detokenizer(prompt).decode(tokens, final=True)


def _add_configured_tokens(backend: Any, config: TokenizerConfig) -> None:
    """New tokens get their ids in transformers' order. A token that tokenizer.json already adds stays as it is."""
    # A class's default is only marked as special: it doesn't extend the publisher's vocabulary.
    defaults = [token for token in config.class_defaults.values() if token and backend.token_to_id(token) is not None]
    candidates = [
        *(config.added_tokens[index] for index in sorted(config.added_tokens)),
        *config.special_tokens,
        *(tokenizers.AddedToken(token, special=True) for token in defaults),
    ]
    present = {token.content for token in backend.get_added_tokens_decoder().values()}
    named = set(config.template_variables.values())
    missing = []
    for token in candidates:
        if token.content not in present:
            present.add(token.content)
            token.special = token.special or token.content in named
            missing.append(token)
    backend.add_tokens(missing)
