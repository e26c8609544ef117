"""An exchange is one request and its answer. This has what the two endpoints that generate have in common."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from mpkc.runtime.generation import Update
from mpkc.runtime.logprobs import Logprob
from mpkc.runtime.request import Request, checked_request
from mpkc.runtime.text.stop_strings import AnswerText
from mpkc.server.errors import ApiError
from mpkc.server.protocol import GenerationRequest
from mpkc.server.service import Service
from mpkc.server.settings import MAX_SCHEMA_BYTES
from mpkc.support.arguments import nth_seed


@dataclass
class Delta:
    """Holds what a choice has gained. A request that isn't streamed gets all of a choice as one."""

    index: int
    is_first: bool
    prompt_logprobs: list[Logprob | None]
    text: str = ""
    logprobs: list[Logprob] = field(default_factory=list)
    finish_reason: str | None = None


@dataclass
class Choice:
    request: Request
    text: AnswerText
    cached_tokens: int = 0
    first_token_at: float | None = None
    has_ended: bool = False


class Exchange(ABC):
    id_prefix: ClassVar[str]
    object_name: ClassVar[str]
    chunk_name: ClassVar[str]

    def __init__(self, service: Service, body: GenerationRequest, prompt_count: int) -> None:
        service.require_name(body.model)
        self.service, self.body = service, body
        self.choice_count = prompt_count * body.n
        self.choices: list[Choice] = []
        self._arrival = time.perf_counter()
        self._heading = {
            "id": f"{self.id_prefix}-{secrets.token_hex(16)}",
            "created": int(time.time()),
            "model": service.settings.name,
        }

    def may_compile_grammar(self) -> bool:
        return bool(self.body.response_format or self.body.structured_outputs)

    @abstractmethod
    def prepare(self) -> None:
        """Adds the choices. It may take long, and may run on another thread."""

    @abstractmethod
    def describe(self, delta: Delta) -> dict[str, Any] | None:
        """Returns the delta as an entry of `choices`, or None if a stream has nothing to send for it."""

    def add_choices(self, request: Request, continued: list[int], shown: Container[int | None] = ()) -> None:
        """Adds `n` choices for a prompt. The request has the fields that the two endpoints spell differently."""
        body, model = self.body, self.service.model
        if len(request.tokens) + request.max_new_tokens > model.max_context:
            raise ApiError(
                400,
                f"this model's maximum context length is {model.max_context} tokens, and the request has "
                f"{len(request.tokens)} in its prompt and needs {request.max_new_tokens} for the answer",
                code="context_length_exceeded",
            )
        if isinstance(request.grammar, str) and len(request.grammar) > MAX_SCHEMA_BYTES:
            raise ApiError(400, f"a request's schemas may have {MAX_SCHEMA_BYTES} bytes in all")
        sampling = {
            name: default if (value := getattr(body, name)) is None else value
            for name, default in self.service.sampling_defaults.items()
        }
        sampling["top_k"] = max(sampling["top_k"], 0)
        request = replace(
            request,
            **sampling,
            presence_penalty=body.presence_penalty,
            frequency_penalty=body.frequency_penalty,
            logit_bias=body.logit_bias,
            stop=body.stop or (),
            stop_tokens=body.stop_token_ids,
            ignore_eos=body.ignore_eos,
            cache_salt=body.cache_salt,
        )
        request = checked_request(model, request)
        for number in range(body.n):
            seed = None if body.seed is None else nth_seed(body.seed, number)
            text = AnswerText(self.service.tokenizer.detokenizer(continued, shown), request.stop)
            self.choices.append(Choice(replace(request, seed=seed, stop=()), text))

    def take(self, update: Update) -> Delta:
        if update.error:
            self.service.note_failure(update.error)
            self.end("error")
            raise update.error
        choice, metrics = self.choices[update.index], self.service.metrics
        delta = Delta(update.index, choice.first_token_at is None, update.prompt_logprobs)
        if delta.is_first:
            choice.first_token_at, choice.cached_tokens = time.perf_counter(), update.cached_tokens
            metrics.first_token.observe(choice.first_token_at - self._arrival)
            metrics.prompt_tokens.inc(len(choice.request.tokens))
            metrics.prefix_queries.inc(len(choice.request.tokens))
            metrics.prefix_hits.inc(update.cached_tokens)
        before = choice.text.token_count
        delta.text = choice.text.add(update.tokens, final=bool(update.finish_reason))
        delta.logprobs = update.logprobs[: choice.text.token_count - before]
        metrics.generation_tokens.inc(choice.text.token_count - before)
        if finish_reason := "stop" if choice.text.has_stopped else update.finish_reason:
            delta.finish_reason = finish_reason
            self._end_choice(choice, finish_reason)
        return delta

    def end(self, reason: str) -> None:
        """Counts the choices that haven't ended by themselves."""
        for choice in self.choices:
            if not choice.has_ended:
                self._end_choice(choice, reason)

    def _end_choice(self, choice: Choice, reason: str) -> None:
        choice.has_ended = True
        metrics, now = self.service.metrics, time.perf_counter()
        metrics.finished.labels(reason).inc()
        if reason in ("stop", "length") and choice.first_token_at:
            metrics.end_to_end.observe(now - self._arrival)
            if choice.text.token_count > 1:
                metrics.per_token.observe((now - choice.first_token_at) / (choice.text.token_count - 1))

    def usage(self) -> dict[str, Any]:
        """A prompt counts once, however many choices it has."""
        firsts = self.choices[:: self.body.n]
        prompt = sum(len(choice.request.tokens) for choice in firsts)
        completion = sum(choice.text.token_count for choice in self.choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(choice.cached_tokens for choice in firsts)},
        }

    def message(self, choices: list[Any], with_usage: bool) -> dict[str, Any]:
        name = self.chunk_name if self.body.stream else self.object_name
        return {**self._heading, "object": name, "choices": choices, "usage": self.usage() if with_usage else None}

    def token_text(self, token: int) -> str:
        """A token that is only part of a character is spelt as OpenAI spells it, so that no two look alike."""
        data = self.service.tokenizer.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
