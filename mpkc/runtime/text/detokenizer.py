"""Turns tokens into text as they arrive.

A piece is a token's spelling in the vocabulary. Pieces that stand for bytes may hold part of a character, or bytes that
are no UTF-8 at all. They are first respelled as whole characters, with U+FFFD for what is invalid. After that no later
piece can change text that was already shown, and the tokenizer's decoder needs only the last few pieces as context.

The tokenizers library has a DecodeStream, but it raises an error on a stray byte after a valid character, and never
gives up a final U+FFFD.
"""

import codecs
import re
from collections import deque
from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

# A decoder treats the start of the text specially, and joins a piece to the one before it.
_CONTEXT_PIECES = 4
# The context lies within this many of a prompt's last tokens, even if each is one byte of a four-byte character.
_PROMPT_TAIL = 32
_TOKEN_IDS = range(2**32)
_BYTE_FALLBACK_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level BPE spells a printable Latin-1 byte as itself, and the other bytes, in order, from U+0100 on.
_UNPRINTABLE = [byte for byte in range(256) if byte == ord(" ") or not chr(byte).isprintable()]
_BYTE_LEVEL_ALPHABET = [chr(256 + _UNPRINTABLE.index(byte) if byte in _UNPRINTABLE else byte) for byte in range(256)]
_BYTE_LEVEL_VALUES = {character: byte for byte, character in enumerate(_BYTE_LEVEL_ALPHABET)}


class Vocabulary:
    """Knows how a tokenizer spells tokens and bytes. All of a tokenizer's streams share one."""

    def __init__(self, backend: Any, decoder_config: Mapping[str, Any] | None) -> None:
        self._backend = backend
        self._decoder = backend.decoder
        self._special_ids = {index for index, token in backend.get_added_tokens_decoder().items() if token.special}
        decoder_types = _decoder_types(decoder_config)
        self._is_byte_level = "ByteLevel" in decoder_types
        self._has_byte_fallback = "ByteFallback" in decoder_types

    def piece(self, token: int, shown: Container[int | None]) -> str | None:
        """Returns None for a special token that isn't `shown`, and for an id that the tokenizer lacks."""
        if (token in self._special_ids and token not in shown) or int(token) not in _TOKEN_IDS:
            return None
        piece: str | None = self._backend.id_to_token(token)
        return piece

    def bytes_of(self, piece: str) -> bytes | None:
        """Returns None for a piece that is text already."""
        if self._is_byte_level and all(character in _BYTE_LEVEL_VALUES for character in piece):
            return bytes(_BYTE_LEVEL_VALUES[character] for character in piece)
        if self._has_byte_fallback and (match := _BYTE_FALLBACK_PIECE.fullmatch(piece)):
            return bytes.fromhex(match[1])
        return None

    def bytes_in_text(self, token: int) -> bytes:
        piece = self.piece(token, (token,))
        if piece is None:
            return b""
        if (data := self.bytes_of(piece)) is not None:
            return data
        # After another piece, the decoder keeps a leading space.
        return self.join(["a", piece]).removeprefix("a").encode()

    def spell_in_bytes(self, text: str) -> list[str]:
        if self._is_byte_level:
            return ["".join(_BYTE_LEVEL_ALPHABET[byte] for byte in text.encode())]
        return [f"<0x{byte:02X}>" for byte in text.encode()]

    def join(self, pieces: list[str]) -> str:
        return str(self._decoder.decode(pieces)) if self._decoder and pieces else " ".join(pieces)


class Detokenizer:
    """Builds the text of one answer. The text is the same however the tokens are divided among the calls."""

    def __init__(self, vocabulary: Vocabulary, prompt: Sequence[int], shown: Container[int | None]) -> None:
        self._vocabulary, self._shown = vocabulary, shown
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        # Each entry is a group of pieces that spells whole characters.
        self._context: deque[list[str]] = deque(maxlen=_CONTEXT_PIECES)
        spelt = (token for token in reversed(prompt) if vocabulary.piece(token, shown) is not None)
        for token in reversed(list(islice(spelt, _PROMPT_TAIL))):
            self._context.extend(self._respell(token))
        # If the prompt ends inside a character that the answer doesn't complete, the U+FFFD belongs to the prompt.
        unfinished_bytes, _ = self._utf8.getstate()
        self._prompt_tail = unfinished_bytes.decode(errors="replace")

    def decode(self, tokens: Iterable[int], final: bool = False) -> str:
        """Returns the text that `tokens` add. An unfinished character is held back, unless the call is `final`."""
        groups = [group for token in tokens for group in self._respell(token)]
        if final:
            groups += self._feed_bytes(b"", final=True)
        return "".join(self._append(group) for group in groups)

    def _respell(self, token: int) -> list[list[str]]:
        piece = self._vocabulary.piece(token, self._shown)
        if piece is None:
            return []
        data = self._vocabulary.bytes_of(piece)
        if data is None:
            return [*self._feed_bytes(b"", final=True), [piece]]
        return self._feed_bytes(data, final=False)

    def _feed_bytes(self, data: bytes, final: bool) -> list[list[str]]:
        characters = self._utf8.decode(data, final)
        return [self._vocabulary.spell_in_bytes(characters)] if characters else []

    def _append(self, group: list[str]) -> str:
        context = [piece for earlier in self._context for piece in earlier]
        shown = self._vocabulary.join(context)
        text = self._vocabulary.join(context + group)[len(shown) :]
        self._context.append(group)
        text = text.removeprefix(self._prompt_tail)
        self._prompt_tail = ""
        return text


def _decoder_types(config: Mapping[str, Any] | None) -> set[str | None]:
    if config is None:
        return set()
    return {config.get("type")}.union(*map(_decoder_types, config.get("decoders", [])))
