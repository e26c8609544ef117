"""Loads a model's tokenizer from its tokenizer.json, with the tokens that the files beside it add."""

import json
import re
from array import array
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from mpkc.errors import ArtifactError, InputError, MpkcError, first_line
from mpkc.runtime.text.chat_template import ChatTemplate, Messages, Tools
from mpkc.runtime.text.config import CLASS_DEFAULTS, PUBLISHED_FILES, TOKENIZER, TokenizerConfig, read_config
from mpkc.runtime.text.control_tokens import ControlTokens
from mpkc.runtime.text.detokenizer import Detokenizer, Vocabulary
from mpkc.runtime.text.turn_cache import TurnCache
from mpkc.support.arguments import PathLike, as_flag, as_named, as_path, as_text, as_tokens, public, wrong
from mpkc.support.files import read_text, refuse_lfs_pointer

# A longer text takes milliseconds, during which other threads must run.
_MAX_CHARACTERS_WITH_GIL = 1 << 11


class Tokenizer:
    """`mpkc.load_tokenizer` returns a Tokenizer, which threads may share."""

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
        self._added_ids = {token.content: index for index, token in self._backend.get_added_tokens_decoder().items()}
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

    def added_token_id(self, token: str) -> int | None:
        """Returns None unless the tokenizer adds this token, and so never spells it in pieces."""
        return self._added_ids.get(token)

    def is_special(self, token: int) -> bool:
        return self._vocabulary.piece(token, ()) is None

    def token_bytes(self, token: int) -> bytes:
        """Returns what the token adds in the middle of a text, also if it is special or only part of a character."""
        return self._vocabulary.bytes_in_text(token)

    @property
    def size(self) -> int:
        return int(max(self._backend.get_vocab().values())) + 1

    def first_difference(self, other: "Tokenizer") -> int | None:
        """Returns the lowest id that the two give different tokens. A family's models often differ in added ones."""
        ours, theirs = (set(one._backend.get_vocab(with_added_tokens=False).items()) for one in (self, other))
        added = {*self._added_ids.values(), *other._added_ids.values()}
        return min((token for _, token in ours ^ theirs if token not in added), default=None)

    def to_json(self) -> str:
        """Returns a tokenizer.json that also has the tokens which the files beside it add."""
        return str(self._backend.to_str())

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.config, self.path.parent)

    @public
    def render(self, messages: Messages, tools: Tools | None = None, **variables: Any) -> str:
        """Returns the chat template's text, up to where the assistant's answer starts."""
        return self.template.render(messages, tools, variables)

    @public
    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """A control token in the text becomes that token. `encode_chat` is for text that users have typed."""
        if not isinstance(text, str):
            raise wrong("text", "a string", text)
        return list(_encode(self._backend, text, as_flag("add_special_tokens", add_special_tokens)).ids)

    @public
    def encode_chat(
        self,
        messages: Messages,
        tools: Tools | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
    ) -> list[int]:
        """Renders and encodes a chat. Only the template writes control tokens; one inside a message stays text."""
        return self.packed_chat(messages, tools, chat_template_kwargs, cache_salt).tolist()

    def packed_chat(
        self,
        messages: Messages,
        tools: Tools | None,
        chat_template_kwargs: Mapping[str, Any] | None,
        cache_salt: str | None,
    ) -> "array[int]":
        """Works like `encode_chat`, and returns the tokens as int32."""
        given = messages, tools, dict(as_named("chat_template_kwargs", chat_template_kwargs))
        try:
            hidden = self._control_tokens.hide(given)
        except RecursionError:
            raise InputError("the messages or tools are nested too deeply") from None
        text = self.template.render(*hidden)
        _require_text(messages)
        if hidden != given:
            return array("i", self._control_tokens.encode(text, _encode))
        salt = None if cache_salt is None else as_text("cache_salt", cache_salt)
        return self._turns.encode(text, salt, lambda part: self.encode(part, False))

    def detokenizer(self, prompt: Sequence[int] = (), shown: Container[int | None] = ()) -> Detokenizer:
        """Starts a stream of the text that further tokens add to `prompt`. It has only the `shown` special tokens."""
        return Detokenizer(self._vocabulary, prompt, shown)

    @public
    def decode(self, tokens: Iterable[int], prompt: Sequence[int] = ()) -> str:
        """Returns the text that `tokens` add to `prompt`, without special tokens."""
        return self.detokenizer(as_tokens(prompt, "prompt")).decode(as_tokens(tokens), final=True)

    @cached_property
    def _turns(self) -> TurnCache:
        return TurnCache(self._backend)

    @cached_property
    def _control_tokens(self) -> ControlTokens:
        return ControlTokens(self._backend)


def _require_text(messages: Messages) -> None:
    """A multimodal model's template writes a placeholder for an image, and the model would then describe nothing."""
    for number, message in enumerate(messages):
        for part in content if isinstance(content := message.get("content"), list | tuple) else ():
            kinds = [part.get("type"), *part] if isinstance(part, Mapping) else []
            if media := next((kind for kind in kinds if re.search("image|video|audio", str(kind))), None):
                raise InputError(f"messages[{number}] has a part with '{media}', and the model takes only text")


@public
def load_tokenizer(folder: PathLike) -> Tokenizer:
    """Loads the tokenizer and the chat template of a compiled folder, or of a Hugging Face one."""
    folder = as_path("folder", folder)
    if not (tokenizer := Tokenizer.from_folder(folder)):
        raise InputError(f"text needs {folder / TOKENIZER}; copy the model's there, or work with tokens")
    return tokenizer


def _encode(backend: Any, text: str, add_special_tokens: bool = False) -> Any:
    try:
        text.encode()
        if len(text) > _MAX_CHARACTERS_WITH_GIL:  # Only the call for batches releases it.
            return backend.encode_batch([text], add_special_tokens=add_special_tokens)[0]
        return backend.encode(text, add_special_tokens=add_special_tokens)
    except UnicodeEncodeError:
        raise InputError("the prompt is not valid Unicode") from None
    except Exception as error:  # A tokenizer without an unknown token fails on text outside its vocabulary.
        raise InputError(f"the tokenizer can't encode the prompt: {first_line(error)}") from error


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
