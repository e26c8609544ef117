"""Remembers the tokens of a chat's earlier turns. Encoding a long chat again takes longer than its prefix hit does.

A tokenizer cuts a text at its added tokens before anything else, so the parts that begin at control tokens have the
same tokens alone as they have in the whole.
"""

import re
import threading
from array import array
from collections import OrderedDict
from collections.abc import Callable
from itertools import pairwise
from typing import Any

_MIN_CHARACTERS = 256  # Shorter parts are joined to those that follow.
_MAX_CHARACTERS = 1 << 24


class TurnCache:
    def __init__(self, backend: Any) -> None:
        added = backend.get_added_tokens_decoder().values()
        matched_first = sorted((token.content for token in added if not token.normalized), key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, matched_first)) or "(?!)")
        # With these flags, a token's match depends on the text before it.
        self._borders = {token.content for token in added if token.special and not (token.lstrip or token.single_word)}
        if any(token.single_word for token in added):
            self._borders = set()
        self._lock = threading.Lock()
        self._parts = OrderedDict[tuple[str | None, str], "array[int]"]()
        self._characters = 0

    def encode(self, text: str, salt: str | None, encode: Callable[[str], list[int]]) -> "array[int]":
        """Only calls with the same salt share parts, so that a call's time says nothing about another tenant's."""
        starts = [0]
        for match in self._pattern.finditer(text):
            if match[0] in self._borders and match.start() - starts[-1] >= _MIN_CHARACTERS:
                starts.append(match.start())
        tokens = array("i")
        for start, end in pairwise([*starts, len(text)]):
            key = salt, text[start:end]
            tokens += self._find(key) or self._add(key, array("i", encode(key[1])))
        return tokens

    def _find(self, key: tuple[str | None, str]) -> "array[int] | None":
        with self._lock:
            if key not in self._parts:
                return None
            self._parts.move_to_end(key)
            return self._parts[key]

    def _add(self, key: tuple[str | None, str], tokens: "array[int]") -> "array[int]":
        with self._lock:
            if len(key[1]) >= _MIN_CHARACTERS and key not in self._parts:
                self._parts[key] = tokens
                self._characters += _size_of(key)
            while self._characters > _MAX_CHARACTERS:
                self._characters -= _size_of(self._parts.popitem(last=False)[0])
        return tokens


def _size_of(key: tuple[str | None, str]) -> int:
    return len(key[0] or "") + len(key[1])
