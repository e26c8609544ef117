"""Runs a compiled model on its device."""

from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, Unpack

import numpy as np

from mpkc import _runtime
from mpkc.errors import InputError
from mpkc.runtime.chat import ChatAnswer
from mpkc.runtime.generation import Generation, Update, serve
from mpkc.runtime.handles import ModelHandle
from mpkc.runtime.pump import AsyncRequests, Pump
from mpkc.runtime.ranks import Followers
from mpkc.runtime.request import Options, Request, Tokens, checked_request
from mpkc.runtime.sequence import Sequence
from mpkc.runtime.text.chat_template import Messages, Tools
from mpkc.runtime.text.generation_config import sampling_defaults
from mpkc.support.arguments import as_iterator, as_named, as_stream, as_tensor, nth_seed, public, wrong

_TYPES = (np.float32, np.int64, np.bool_)  # The order is that of mpkc_kind.


def _shape_of(tensor: object) -> tuple[int, ...]:
    return tuple(tensor.shape if isinstance(tensor, np.ndarray) else _runtime.shape_of(tensor))


class Model(ModelHandle):
    """`mpkc.load` returns a Model, which threads may share. Closing it, or dropping it, frees its device memory."""

    _instead_of_a_copy = "share it between threads, or load its folder again"
    _followers: Followers | None = None

    @public
    def __init__(self, folder: Path, handle: _runtime.Model, followers: Followers | None = None) -> None:
        if not isinstance(handle, _runtime.Model):
            raise wrong("handle", "one that mpkc.load has made", handle)
        info = handle.describe()
        self._open = handle
        self.folder = folder
        self._followers = followers
        self._pump = Pump()
        self.rank: int = info["rank"]
        self.ranks: int = info["ranks"]
        self.is_decoder: bool = info["is_decoder"]
        self.is_emulated: bool = info["is_emulated"]
        self.max_batch: int = info["max_batch"]
        self.max_context: int = info["max_context"]
        self.vocabulary: int = info["vocabulary"]
        self.kv_positions: int = info["kv_positions"]
        self.step_rows: int = info["step_rows"]
        self.draft_depth: int = info["draft_depth"]
        self.device_name: str = info["device_name"]
        self.device_bytes: int = info["device_bytes"]
        # These map each tensor's name to its shape after the leading dimensions.
        self.inputs = {name: tuple(shape) for name, is_output, shape in info["ports"] if not is_output}
        self.outputs = {name: tuple(shape) for name, is_output, shape in info["ports"] if is_output}
        # A general program takes only these: for each set of sizes, the whole shape of every tensor.
        names = [*self.inputs, *self.outputs]
        size_sets = [dict(zip(names, ports, strict=True)) for ports in info["size_sets"]]
        self.shapes = [{name: tuple(shape) for name, (_, _, shape) in ports.items()} for ports in size_sets]
        first_set = size_sets[0] if size_sets else {}
        self.changed = [name for name, (_, is_changed, _) in first_set.items() if is_changed]
        self._types = {name: _TYPES[kind] for name, (kind, _, _) in first_set.items()}

    @cached_property
    def sampling_defaults(self) -> dict[str, Any]:
        """Returns the fields of a Request that the model's generation_config.json recommends."""
        return sampling_defaults(self.folder)

    @public
    def close(self) -> None:
        self._open = None
        if followers := self._followers:
            self._followers = None
            followers.end()

    def __del__(self) -> None:
        self.close()

    @public
    def follow(self) -> None:
        """Runs a tensor-parallel rank other than 0, until rank 0 has closed its model."""
        self._handle.follow()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @public
    def run(
        self, inputs: Mapping[str, Any], *, outputs: Mapping[str, Any] | None = None, stream: int = 0
    ) -> dict[str, Any]:
        """Maps tensors by name. Results go into `outputs` where it names them, else into new arrays of float32,
        int64 or bool.

        A decoder maps `input_ids` [batch, length] to `logits` [batch, length, vocabulary], from an empty cache.
        `stream` is the address of a CUDA stream.
        """
        handle = self._handle
        inputs = as_named("inputs", inputs)
        given = as_named("outputs", outputs)
        stream = as_stream(stream)
        if inputs.keys() != self.inputs.keys() or not given.keys() <= self.outputs.keys():
            raise InputError(
                f"the model maps {list(self.inputs)} to {list(self.outputs)}, "
                f"and was given the inputs {list(inputs)} and the outputs {list(given)}"
            )
        tensors = {name: as_tensor(name, value, stream, written=name in self.changed) for name, value in inputs.items()}
        shapes = self._shapes({name: _shape_of(tensor) for name, tensor in tensors.items()})
        results = {
            name: given[name] if name in given else np.empty(shapes[name], self._types.get(name, np.float32))
            for name in self.outputs
        }
        tensors |= {name: as_tensor(name, value, stream, written=True) for name, value in results.items()}
        handle.run(tensors, stream)
        return results

    def _shapes(self, given: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
        """Returns the outputs' shapes. If the inputs don't fit, the library will say why."""
        if self.shapes:
            return next((shapes for shapes in self.shapes if given.items() <= shapes.items()), self.shapes[0])
        first, row_shape = next(iter(self.inputs.items()))
        leading = given[first][: max(len(given[first]) - len(row_shape), 0)]
        return {name: (*leading, *row) for name, row in self.outputs.items()}

    @public
    def generate(
        self, prompts: Iterable[Tokens], max_new_tokens: int = 32, **options: Unpack[Options]
    ) -> list[list[int]]:
        """Returns the continuation of each prompt, with the token that stopped it. Prompt i has the seed `seed + i`."""
        template = Request((), max_new_tokens, **options)
        # One iterator of stop tokens or strings must serve all prompts.
        if isinstance(template.stop_tokens, Iterator):
            template = replace(template, stop_tokens=list(template.stop_tokens))
        if isinstance(template.stop, Iterator):
            template = replace(template, stop=list(template.stop))
        requests = [replace(template, tokens=prompt) for prompt in as_iterator("prompts", prompts, "prompts")]
        if (seed := options.get("seed")) is not None:
            requests = [replace(request, seed=nth_seed(seed, i)) for i, request in enumerate(requests)]
        results: list[list[int]] = [[] for _ in requests]
        for update in self.serve(requests):
            results[update.index] += update.tokens
        return results

    @public
    def stream(self, prompt: Tokens, max_new_tokens: int = 32, **options: Unpack[Options]) -> Iterator[int]:
        """Works like `generate` for one prompt, but yields a token at a time."""
        return self._stream(checked_request(self, Request(prompt, max_new_tokens, **options)))

    def _stream(self, request: Request) -> Iterator[int]:
        with self.submit(request) as generation:
            yield from generation

    @public
    def astream(self, prompt: Tokens, max_new_tokens: int = 32, **options: Unpack[Options]) -> AsyncIterator[int]:
        """Works like `stream`, for an `async for`."""
        return self._astream(checked_request(self, Request(prompt, max_new_tokens, **options)))

    async def _astream(self, request: Request) -> AsyncIterator[int]:
        with self.submit_async([request]) as updates:
            async for update in updates:
                if update.error:
                    raise update.error
                for token in update.tokens:
                    yield token

    @public
    def submit_async(self, requests: Iterable[Request]) -> AsyncRequests:
        """Submits requests together, from an event loop. An `async for` over the result yields their updates."""
        return AsyncRequests(self, self._pump, as_iterator("requests", requests, "Requests"))

    @public
    def chat(
        self,
        messages: Messages,
        max_new_tokens: int | None = None,
        *,
        tools: Tools | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> ChatAnswer:
        """Answers a chat in text. By default it samples as the model's publisher recommends, until the answer ends."""
        prompt = self.tokenizer.packed_chat(messages, tools, chat_template_kwargs, options.get("cache_salt"))
        count = self.max_context if max_new_tokens is None else max_new_tokens
        request = Request(prompt, count, **{**self.sampling_defaults, **options})
        return ChatAnswer(self, self._pump, checked_request(self, request))

    @public
    def submit(self, request: Request) -> Generation:
        """Starts a request beside those that are running, and returns at once."""
        return Generation(self, request)._start()

    @public
    def serve(
        self, requests: Iterable[Request], *, steps_a_launch: int | None = None, keep_going: bool = False
    ) -> Iterator[Update]:
        """Submits all requests together, and yields their tokens. Leaving the loop cancels those that are left.

        A request that is refused or fails raises its error; with `keep_going` its last update carries that instead.
        """
        return serve(self, requests, steps_a_launch, keep_going)

    @public
    def sequence(self, cache_salt: str | None = None) -> Sequence:
        """Returns an empty sequence, whose KV is kept between calls."""
        return Sequence(self, cache_salt)

    @public
    def statistics(self) -> dict[str, int]:
        """Returns the fields of `mpkc_statistics`."""
        return self._handle.statistics()
