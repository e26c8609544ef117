"""Prepares a chat's requests, and describes their answers."""

import re
import secrets
from dataclasses import replace
from typing import Any

from mpkc.runtime.logprobs import Logprob
from mpkc.runtime.request import Request, Tokens
from mpkc.runtime.text import channels
from mpkc.server.chat import call_readers, formats
from mpkc.server.chat.call_readers import Functions, ToolCall
from mpkc.server.chat.channel_parser import ChannelParser
from mpkc.server.chat.formats import BARE_CALLS, CallFormat, ReasoningFormat
from mpkc.server.chat.grammar import CallRules, answer_grammar, channel_grammar
from mpkc.server.chat.messages import chat_prompt, functions_of
from mpkc.server.chat.parser import AnswerParser, Parts
from mpkc.server.constraints import format_rule
from mpkc.server.errors import ApiError
from mpkc.server.exchange import Delta, Exchange
from mpkc.server.protocol import ChatRequest, NamedTool
from mpkc.server.service import Service

_PROMPT_TAIL = 16  # A marker that ends the prompt lies within this many tokens, however it is spelt.


class ChatCompletion(Exchange):
    id_prefix, object_name, chunk_name = "chatcmpl", "chat.completion", "chat.completion.chunk"
    body: ChatRequest

    def __init__(self, service: Service, body: ChatRequest) -> None:
        super().__init__(service, body, 1)
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        self._template = service.tokenizer.config.chat_template or ""
        self._calls: CallFormat | None = None
        self._parsers: list[AnswerParser | ChannelParser] = []

    def may_compile_grammar(self) -> bool:
        return super().may_compile_grammar() or bool(self.body.tools)

    def prepare(self) -> None:
        body, tokenizer = self.body, self.service.tokenizer
        functions = functions_of(body.tools)
        prompt = chat_prompt(tokenizer, body, body.cache_salt)
        reasoning, is_reasoning = self._reasoning_after(prompt)
        content = format_rule(body)
        self._calls, call_rules = self._call_handling(functions, has_format=bool(content))
        has_channels, grammar = channels.has_channels(self._template), None
        if has_channels and (content or call_rules):
            grammar = channel_grammar(tokenizer, content, call_rules)
        elif content or call_rules:
            grammar = answer_grammar(tokenizer, reasoning, is_reasoning, content, call_rules)

        markers = list(channels.MARKERS) if has_channels else [reasoning.opener, reasoning.closer] if reasoning else []
        markers += [self._calls.opener, self._calls.closer, *self._calls.inner_tokens] if self._calls else []
        room = max(self.service.model.max_context - len(prompt), 1)
        count = body.max_completion_tokens or body.max_tokens or room
        request = Request(prompt, count, logprobs=body.top_logprobs if body.logprobs else None, grammar=grammar)
        self.add_choices(request, [], set(map(tokenizer.added_token_id, markers)))
        self._parsers = [
            ChannelParser(bool(self._calls))
            if has_channels
            else AnswerParser(reasoning, is_reasoning, self._calls, functions)
            for _ in self.choices
        ]

    def _reasoning_after(self, prompt: Tokens) -> tuple[ReasoningFormat | None, bool]:
        """Returns the format if the answer may reason, and whether the prompt has opened the reasoning."""
        if not (found := formats.reasoning_format(self._template)):
            return None, False
        tail = b"".join(map(self.service.tokenizer.token_bytes, prompt[-_PROMPT_TAIL:])).rstrip()
        if tail.endswith(found.closer.encode()):
            return None, False
        return found, tail.endswith((found.opener + found.label).encode())

    def _call_handling(self, functions: Functions, has_format: bool) -> tuple[CallFormat | None, CallRules | None]:
        """Returns how the answer's calls are read, if it may have any, and the rules that they must follow."""
        choice = self.body.tool_choice
        if choice == "none" or (choice == "auto" and not functions):
            return None, None
        allowed = list(functions.values())
        if isinstance(choice, NamedTool):
            allowed = [function for function in allowed if function.name == choice.function.name]
        if not allowed:
            raise ApiError(400, "tool_choice asks for a tool that tools doesn't have", "tool_choice")
        native = formats.call_format(self._template)
        if choice == "auto" and not native:
            cause = (
                "writes tool calls in a form that mpkc can't read"
                if re.search(r"\btools\b", self._template)
                else "has no place for tools"
            )
            raise ApiError(
                400, f"the model's chat template {cause}; set tool_choice to 'required' or to a function", "tools"
            )
        if choice == "auto" and not has_format and not any(function.strict for function in allowed):
            return native, None
        found = replace(native, read=call_readers.read_json) if native and native.opener else BARE_CALLS
        allows_several = self.body.parallel_tool_calls and not isinstance(choice, NamedTool)
        return found, CallRules(found, allowed, choice != "auto", allows_several)

    def describe(self, delta: Delta) -> dict[str, Any] | None:
        parts = self._parsers[delta.index].add(delta.text, final=bool(delta.finish_reason))
        message = self._message_of(parts, delta.is_first)
        if not (message or delta.logprobs or delta.finish_reason):
            return None
        return {
            "index": delta.index,
            "delta" if self.body.stream else "message": message,
            "logprobs": {"content": list(map(self._describe_logprob, delta.logprobs))} if self.body.logprobs else None,
            "finish_reason": "tool_calls" if parts.calls and delta.finish_reason == "stop" else delta.finish_reason,
        }

    def _message_of(self, parts: Parts, is_first: bool) -> dict[str, Any]:
        message: dict[str, Any] = {}
        if is_first:
            message = {"role": "assistant", "content": None if parts.calls else ""}
        if parts.content:
            message["content"] = parts.content
        if parts.reasoning:  # Clients know it by either name.
            message["reasoning"] = message["reasoning_content"] = parts.reasoning
        if calls := parts.calls[: None if self.body.parallel_tool_calls else 1]:
            message["tool_calls"] = [self._describe_call(index, call) for index, call in enumerate(calls)]
        return message

    def _describe_call(self, index: int, call: ToolCall) -> dict[str, Any]:
        assert self._calls
        call_id = self._calls.id_prefix + secrets.token_hex(self._calls.id_length)[: self._calls.id_length]
        return ({"index": index} if self.body.stream else {}) | {
            "id": call_id,
            "type": "function",
            "function": call._asdict(),
        }

    def _describe_logprob(self, logprob: Logprob) -> dict[str, Any]:
        def describe(token: int, value: float) -> dict[str, Any]:
            return {
                "token": self.token_text(token),
                "logprob": value,
                "bytes": list(self.service.tokenizer.token_bytes(token)),
            }

        top = [describe(token, value) for token, value in logprob.top.items()]
        return describe(logprob.token, logprob.logprob) | {"top_logprobs": top}
