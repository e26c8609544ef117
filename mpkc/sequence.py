"""Tokens whose KV is kept between calls: for chat, and for callers with a decoding loop of their own."""

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np

from mpkc.arguments import as_integer, as_tensor, as_tokens
from mpkc.errors import InputError
from mpkc.generation import Generation, Options, Request, Tokens

if TYPE_CHECKING:
    from mpkc.model import Model


class Sequence:
    """Comes from `Model.sequence`. It takes one call at a time, and one that fails leaves it as it was.

    When the cache runs short it loses its KV, and the next call computes that again.
    """

    _id = 0

    def __init__(self, model: "Model") -> None:
        self._model = model
        self._id = model._handle.open_sequence()

    @property
    def tokens(self) -> list[int]:
        return self._model._handle.sequence_tokens(self._id)

    def __len__(self) -> int:
        return len(self.tokens)

    def append(self, tokens: Tokens) -> None:
        self._model._handle.append(self._id, as_tokens(tokens), {}, False, 0)

    def logits(self, tokens: Tokens, *, out: Any = None, stream: int = 0) -> Any:
        """Appends tokens, and gives the float32 logits after each, [tokens, vocabulary], in `out` or a new array."""
        return self._score(as_tokens(tokens), False, out, stream)

    def log_probabilities(self, tokens: Tokens, *, out: Any = None, stream: int = 0) -> Any:
        """The same, with each row normalised."""
        return self._score(as_tokens(tokens), True, out, stream)

    def _score(self, tokens: list[int], log_softmax: bool, out: Any, stream: int) -> Any:
        result = np.empty((len(tokens), self._model.vocabulary), np.float32) if out is None else out
        output = {"out": as_tensor("out", result, stream, written=True)}
        self._model._handle.append(self._id, tokens, output, log_softmax, stream)
        return result

    def submit(self, request: Request) -> Generation:
        """Appends the request's tokens, if it has any, and then those that it generates, as they are handed over."""
        return Generation(self._model, request, self)._start()

    def generate(self, tokens: Tokens = (), max_new_tokens: int = 32, **options: Unpack[Options]) -> list[int]:
        with self.submit(Request(tokens, max_new_tokens, **options)) as generation:
            return generation.result()

    def stream(self, tokens: Tokens = (), max_new_tokens: int = 32, **options: Unpack[Options]) -> Iterator[int]:
        """If the loop is left early, the sequence ends with the last token that it saw."""
        generation = self.submit(Request(tokens, max_new_tokens, **options))
        seen = 0
        try:
            for token in generation:
                seen += 1
                yield token
        finally:
            generation.cancel()
            if seen < len(generation.tokens):
                with suppress(InputError):  # it has been closed
                    self.rollback(len(generation.tokens) - seen)

    def rollback(self, count: int) -> None:
        """Takes back the last `count` tokens."""
        length = len(self)
        if not 0 <= as_integer("the count", count) <= length:
            raise InputError(f"the sequence has {length} tokens, so {count} can't be taken back")
        self._model._handle.truncate(self._id, length - count)

    def close(self) -> None:
        """Cancels its request and frees its KV, as dropping it does."""
        if self._id:
            with suppress(InputError):  # it is closed already, or its model is
                self._model._handle.close_sequence(self._id)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()
