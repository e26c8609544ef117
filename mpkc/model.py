"""A compiled model on its device."""

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from mpkc import _runtime
from mpkc.errors import InputError

FINISH_REASONS: dict[int, Literal["length", "stop"]] = {1: "length", 2: "stop"}
# A launch costs tens of microseconds. Between launches tokens are handed over, and Ctrl-C is noticed.
STEPS_A_LAUNCH = 64
STEPS_A_STREAMED_LAUNCH = 8
_CUDA, _LEGACY_DEFAULT_STREAM = 2, 1  # DLPack's numbers


@dataclass(frozen=True)
class Request:
    tokens: Sequence[int]
    max_new_tokens: int = 32
    stop_tokens: Sequence[int] = ()
    ignore_eos: bool = False  # go on past the model's own end-of-text tokens


@dataclass(frozen=True)
class Update:
    """New tokens of the request at `index`. Its last update has a `finish_reason`."""

    index: int
    tokens: list[int]
    finish_reason: Literal["length", "stop"] | None


def as_tensor(name: str, value: Any, stream: int = 0, *, written: bool = False) -> object:
    """A NumPy array or a DLPack capsule, as `_runtime` takes them. Only what it can't read in place is copied."""
    if not isinstance(value, np.ndarray) and hasattr(value, "__dlpack__"):
        value = value.detach() if getattr(value, "requires_grad", False) else value
        value = value.contiguous() if hasattr(value, "contiguous") and not written else value
        on_gpu = value.__dlpack_device__()[0] == _CUDA
        return value.__dlpack__(stream=stream or _LEGACY_DEFAULT_STREAM) if on_gpu else value.__dlpack__()
    if written:
        if not isinstance(value, np.ndarray) or not value.flags.carray or not value.dtype.isnative:
            raise InputError(f"the output '{name}' must be a writable, contiguous array")
        return value
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InputError(f"'{name}' is not a tensor: {error}") from error
    if array.dtype.kind in "iu" and array.dtype not in (np.int32, np.int64):
        return array.astype(np.int64, order="C")
    native = array.dtype.newbyteorder("=") if not array.dtype.isnative else array.dtype
    return np.require(array, np.float32 if native == np.float64 else native, ["C", "A"])


def _int32(what: str, value: int) -> int:
    try:
        if not isinstance(value, bool) and -(2**31) <= operator.index(value) < 2**31:
            return operator.index(value)
    except TypeError:
        pass
    raise InputError(f"{what} must be a whole number of 32 bits, not {value!r}")


def _tokens(values: Sequence[int]) -> list[int]:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise InputError(f"tokens must come as a list of numbers, not as {type(values).__name__}")
    return [_int32("a token", value) for value in values]


class Model:
    """Comes from `mpkc.load`. Closing it, or dropping it, frees its device memory."""

    def __init__(self, folder: Path, handle: _runtime.Model) -> None:
        info = handle.describe()
        self._open: _runtime.Model | None = handle
        self.folder = folder
        self.is_decoder: bool = info["is_decoder"]
        self.is_emulated: bool = info["is_emulated"]
        self.max_batch: int = info["max_batch"]
        self.max_context: int = info["max_context"]
        self.vocabulary: int = info["vocabulary"]
        self.device_name: str = info["device_name"]
        self.device_bytes: int = info["device_bytes"]
        # The shape of each tensor after its leading dimensions, by name.
        self.inputs = {name: tuple(shape) for name, is_output, shape in info["ports"] if not is_output}
        self.outputs = {name: tuple(shape) for name, is_output, shape in info["ports"] if is_output}

    @property
    def _handle(self) -> _runtime.Model:
        if self._open is None:
            raise InputError("the model has been closed")
        return self._open

    def close(self) -> None:
        self._open = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(
        self, inputs: Mapping[str, Any], *, outputs: Mapping[str, Any] | None = None, stream: int = 0
    ) -> dict[str, Any]:
        """Maps tensors by name. Results go into `outputs` where it names them, else into new float32 arrays.

        A decoder maps `input_ids` [batch, length] to `logits` [batch, length, vocabulary], from an empty cache.
        `stream` is the address of a CUDA stream.
        """
        given = dict(outputs or {})
        if inputs.keys() != self.inputs.keys() or not given.keys() <= self.outputs.keys():
            raise InputError(
                f"the model maps {list(self.inputs)} to {list(self.outputs)}, and was given {[*inputs, *given]}"
            )
        tensors = {name: as_tensor(name, value, stream) for name, value in inputs.items()}
        first, row_shape = next(iter(self.inputs.items()))
        tensor = tensors[first]
        shape = tensor.shape if isinstance(tensor, np.ndarray) else _runtime.shape_of(tensor)
        leading = shape[: max(len(shape) - len(row_shape), 0)]
        results = {
            name: given[name] if name in given else np.empty((*leading, *row), np.float32)
            for name, row in self.outputs.items()
        }
        tensors |= {name: as_tensor(name, value, stream, written=True) for name, value in results.items()}
        self._handle.run(tensors, stream)
        return results

    def generate(
        self,
        prompts: Iterable[Sequence[int]],
        max_new_tokens: int = 32,
        *,
        stop_tokens: Sequence[int] = (),
        ignore_eos: bool = False,
    ) -> list[list[int]]:
        """The greedy continuation of each prompt, with the token that stopped it."""
        requests = [Request(prompt, max_new_tokens, stop_tokens, ignore_eos) for prompt in prompts]
        results: list[list[int]] = [[] for _ in requests]
        for update in self.serve(requests):
            results[update.index] += update.tokens
        return results

    def stream(
        self,
        prompt: Sequence[int],
        max_new_tokens: int = 32,
        *,
        stop_tokens: Sequence[int] = (),
        ignore_eos: bool = False,
    ) -> Iterator[int]:
        """Like `generate` for one prompt, a token at a time."""
        request = Request(prompt, max_new_tokens, stop_tokens, ignore_eos)
        for update in self.serve([request], steps_a_launch=1 if self.is_emulated else STEPS_A_STREAMED_LAUNCH):
            yield from update.tokens

    def serve(self, requests: Iterable[Request], *, steps_a_launch: int | None = None) -> Iterator[Update]:
        """Decodes requests together, `max_batch` at a time. Leaving the loop cancels those that are left."""
        handle = self._handle
        steps = steps_a_launch if steps_a_launch is not None else 1 if self.is_emulated else STEPS_A_LAUNCH
        if _int32("steps_a_launch", steps) < 1:
            raise InputError(f"steps_a_launch must be at least 1, not {steps}")
        running: dict[int, int] = {}
        try:
            for index, request in enumerate(requests):
                running[index] = self._submit(index, request)
            while running:
                handle.advance(steps)
                for index in list(running):
                    # A poll that ends the request, or raises its failure, forgets its id.
                    number = running.pop(index)
                    tokens, finish = handle.poll(number)
                    if not finish:
                        running[index] = number
                    if tokens or finish:
                        yield Update(index, tokens, FINISH_REASONS.get(finish))
        finally:
            for number in running.values():
                handle.cancel(number)

    def _submit(self, index: int, request: Request) -> int:
        try:
            count = _int32("max_new_tokens", request.max_new_tokens)
            return self._handle.submit(_tokens(request.tokens), count, _tokens(request.stop_tokens), request.ignore_eos)
        except InputError as error:
            raise InputError(f"request {index + 1}: {error}") from None
