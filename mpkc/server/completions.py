"""Implements /v1/completions."""

from collections import Counter
from typing import Any

from mpkc.runtime.logprobs import Logprob
from mpkc.runtime.request import Request
from mpkc.server.constraints import format_rule
from mpkc.server.errors import ApiError
from mpkc.server.exchange import Delta, Exchange
from mpkc.server.protocol import CompletionRequest
from mpkc.server.service import Service
from mpkc.support.arguments import as_tokens


class Completion(Exchange):
    id_prefix = "cmpl"
    object_name = chunk_name = "text_completion"
    body: CompletionRequest

    def __init__(self, service: Service, body: CompletionRequest) -> None:
        given: Any = body.prompt
        if given == []:
            raise ApiError(400, "the prompt is empty", "prompt")
        self._prompts: list[str | list[int]] = [given] if isinstance(given, str) or isinstance(given[0], int) else given
        self._offsets = Counter[int]()
        super().__init__(service, body, len(self._prompts))

    def encode_prompts(self) -> list[list[int]]:
        encode, adds_special = self.service.tokenizer.encode, self.body.add_special_tokens
        return [encode(one, adds_special) if isinstance(one, str) else as_tokens(one) for one in self._prompts]

    def prepare(self) -> None:
        body = self.body
        rule = format_rule(body)
        for tokens in self.encode_prompts():
            request = Request(
                tokens,
                body.max_tokens,
                logprobs=body.logprobs,
                prompt_logprobs=body.logprobs if body.echo else None,
                grammar=rule and f"start: {rule}",
            )
            self.add_choices(request, tokens)

    def describe(self, delta: Delta) -> dict[str, Any] | None:
        text, logprobs = delta.text, None
        echoes = self.body.echo and delta.is_first
        if echoes:
            prompt = self._prompts[delta.index // self.body.n]
            text = (prompt if isinstance(prompt, str) else self.service.tokenizer.decode(prompt)) + text
        if self.body.logprobs is not None:
            prompt_tokens = self.choices[delta.index].request.tokens
            scored = list(zip(prompt_tokens, delta.prompt_logprobs, strict=True)) if echoes else []
            logprobs = self._logprobs(delta.index, scored + [(logprob.token, logprob) for logprob in delta.logprobs])
        if not (text or logprobs or delta.is_first or delta.finish_reason):
            return None
        return {"index": delta.index, "text": text, "logprobs": logprobs, "finish_reason": delta.finish_reason}

    def _logprobs(self, index: int, scored: list[tuple[int, Logprob | None]]) -> dict[str, Any]:
        offsets = []
        for token, _ in scored:
            offsets.append(self._offsets[index])
            self._offsets[index] += self._characters_in(token)
        return {
            "tokens": [self.token_text(token) for token, _ in scored],
            "token_logprobs": [logprob and logprob.logprob for _, logprob in scored],
            "top_logprobs": [logprob and self._top_of(logprob) for _, logprob in scored],
            "text_offset": offsets,
        }

    def _characters_in(self, token: int) -> int:
        """A character counts for the token that has its first byte. The text has no special token."""
        tokenizer = self.service.tokenizer
        return 0 if tokenizer.is_special(token) else sum(byte >> 6 != 2 for byte in tokenizer.token_bytes(token))

    def _top_of(self, logprob: Logprob) -> dict[str, float]:
        """As in OpenAI's API, this has the chosen token too. Of tokens with the same text, the likelier stays."""
        top: dict[str, float] = {}
        for token, value in (*logprob.top.items(), (logprob.token, logprob.logprob)):
            top.setdefault(self.token_text(token), value)
        return top
