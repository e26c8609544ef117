"""Submits requests to a decoder, and returns their tokens."""

import secrets
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Literal, Self, TypeAlias, TypedDict

from mpkc.errors import InputError, MpkcError
from mpkc.runtime.handles import ModelHandle, SequenceHandle, Uncopyable, handle_of
from mpkc.support.arguments import (
    as_flag,
    as_integer,
    as_iterator,
    as_number,
    as_tokens,
    nth_seed,
    public,
    require_range,
    wrong,
)

Tokens: TypeAlias = Sequence[int]
FinishReason: TypeAlias = Literal["length", "stop", "cancelled", "error"]

FINISH_REASONS: dict[int, FinishReason] = {1: "length", 2: "stop"}
WAIT_MS = 20  # Python notices Ctrl-C only between two waits.


@dataclass(frozen=True)
class Request:
    tokens: Tokens
    max_new_tokens: int = 32
    stop_tokens: Tokens = ()
    ignore_eos: bool = False  # Generation goes on past the model's own end-of-text tokens.
    temperature: float = 0  # A temperature of 0 is greedy.
    top_k: int = 0  # A value of 0 keeps all tokens.
    top_p: float = 1
    seed: int | None = None  # None takes a random seed.


# The values are checked when the request is submitted, so that `serve` can report each request's error on its own.
Request.__init__ = public(Request.__init__)  # type: ignore[method-assign]


class Options(TypedDict, total=False):
    """Holds the other fields of a request, as keyword arguments."""

    stop_tokens: Tokens
    ignore_eos: bool
    temperature: float
    top_k: int
    top_p: float
    seed: int | None


@dataclass(frozen=True)
class Update:
    """Holds new tokens of the request at `index`. The request's last update has a `finish_reason`."""

    index: int
    tokens: list[int]
    finish_reason: FinishReason | None
    error: MpkcError | None = None


def checked_request(model: ModelHandle, request: Request) -> Request:
    """Gives the request in plain Python types. The library checks what depends on the model's sizes."""
    handle_of(model)
    if not isinstance(request, Request):
        raise wrong("request", "an mpkc.Request", request)
    if not 0 < (top_p := as_number("top_p", request.top_p)) <= 1:
        raise InputError(f"top_p must be above 0 and at most 1, not {request.top_p}")
    stop_tokens = list(request.stop_tokens) if isinstance(request.stop_tokens, Set) else request.stop_tokens
    return Request(
        as_tokens(request.tokens, "prompt's tokens"),
        as_integer("max_new_tokens", request.max_new_tokens),
        as_tokens(stop_tokens, "stop_tokens"),
        as_flag("ignore_eos", request.ignore_eos),
        as_number("the temperature", request.temperature),
        as_integer("top_k", request.top_k),
        top_p,
        None if request.seed is None else nth_seed(request.seed, 0),
    )


class Generation(Uncopyable):
    """Tracks a running request, and yields its tokens as they come. Any thread may cancel it, as dropping it does."""

    _instead_of_a_copy = "keep its tokens, or submit its request again"
    finish_reason: FinishReason | None = "error"  # It keeps this value if the request is refused.

    @public
    def __init__(self, model: ModelHandle, request: Request, sequence: SequenceHandle | None = None) -> None:
        request = checked_request(model, request)
        if sequence is not None and getattr(sequence, "_model", None) is not model:
            raise wrong("sequence", "a Sequence of the same model", sequence)
        self.tokens: list[int] = []  # These have been returned so far.
        self._model, self._lock = model, threading.RLock()
        self._sequence = sequence  # This keeps it alive, because dropping a sequence cancels its request.
        self._id = model._handle.submit(
            request.tokens,
            request.stop_tokens,
            max_new_tokens=request.max_new_tokens,
            ignore_eos=request.ignore_eos,
            temperature=request.temperature,
            top_k=request.top_k,
            top_p=request.top_p,
            seed=secrets.randbits(64) if request.seed is None else request.seed,
            sequence=0 if sequence is None else sequence._id,
        )
        self.finish_reason = None

    def _start(self) -> Self:
        """Launches the kernel unless it is running, as every poll does."""
        self._model._handle.wait([], 0, 0)
        return self

    @public
    def poll(self) -> list[int]:
        """Returns the tokens since the last poll, without waiting. It raises the request's failure, once."""
        if self.finish_reason:
            return []
        handle = self._model._handle  # This raises in a forked child, where the lock's holder may be missing.
        with self._lock:
            if self.finish_reason:
                return []
            try:
                tokens, finish = handle.poll(self._id)
            except MpkcError:
                self.finish_reason = "error"
                raise
            self.tokens += tokens
            self.finish_reason = FINISH_REASONS.get(finish)
            return tokens

    def __iter__(self) -> Iterator[int]:
        while not self.finish_reason:
            if self._model._handle.wait([self._id], WAIT_MS, 0):
                yield from self.poll()

    @public
    def result(self) -> list[int]:
        """Waits for the end, and gives all its tokens."""
        for _ in self:
            pass
        return self.tokens

    @public
    def cancel(self) -> None:
        # An exiting interpreter may have stopped a daemon thread that holds the lock.
        if self.finish_reason or sys.is_finalizing():
            return
        try:
            handle = self._model._handle
        except InputError:  # The model is closed, or belongs to the parent of a fork.
            self.finish_reason = "cancelled"
            return
        with self._lock:
            if not self.finish_reason:
                self.finish_reason = "cancelled"
                with suppress(InputError):  # The request has gone with its sequence.
                    handle.cancel(self._id)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def __del__(self) -> None:
        self.cancel()


def serve(
    model: ModelHandle, requests: Iterable[Request], steps_a_launch: int | None, keep_going: bool
) -> Iterator[Update]:
    """See `Model.serve`."""
    handle_of(model)
    steps = 0 if steps_a_launch is None else require_range("steps_a_launch", steps_a_launch, 1, 2**32 - 1)
    return _serve(model, as_iterator("requests", requests, "Requests"), steps, as_flag("keep_going", keep_going))


def _serve(model: ModelHandle, requests: Iterable[Request], steps_a_launch: int, keep_going: bool) -> Iterator[Update]:
    running: dict[int, tuple[int, Generation]] = {}
    refused = []
    try:
        for index, request in enumerate(requests):
            try:
                generation = Generation(model, request)
                running[generation._id] = index, generation
            except InputError as error:
                if not keep_going:
                    raise InputError(f"request {index + 1}: {error}") from None
                refused.append(Update(index, [], "error", error))
        yield from refused
        while running:
            # Requests are admitted in order, so only the oldest can have tokens.
            oldest = list(islice(running, 2 * model.max_batch))
            for number in model._handle.wait(oldest, WAIT_MS, steps_a_launch):
                index, generation = running[number]
                try:
                    update = Update(index, generation.poll(), generation.finish_reason)
                except MpkcError as error:
                    if not keep_going:
                        raise
                    update = Update(index, [], "error", error)
                if update.finish_reason:
                    del running[number]
                if update.tokens or update.finish_reason:
                    yield update
    finally:
        # The youngest goes first. Otherwise a waiting request could be admitted in place of one just cancelled.
        for _, generation in reversed(running.values()):
            generation.cancel()
