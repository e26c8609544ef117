"""Structured output: llguidance turns a JSON schema or a grammar into a mask of the allowed tokens at each step."""

import json
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpkc.errors import InputError, UnsupportedError, first_line
from mpkc.runtime.text.grammar_trial import GrammarTrials
from mpkc.runtime.text.tokenizer import Tokenizer
from mpkc.support.arguments import wrong

# Without a bound, a model that wants to say something else can write whitespace until its limit.
_JSON_DEFAULTS = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,40}"}


def json_rule(schema: Mapping[str, Any]) -> str:
    """Returns the body of a Lark rule that matches the schema's JSON."""
    if not isinstance(schema, Mapping):
        raise wrong("json_schema", "a JSON schema as a mapping", schema)
    try:
        return f"%json {json.dumps({'x-guidance': _JSON_DEFAULTS, **schema}, allow_nan=False)}"
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"the JSON schema is not JSON: {error}") from error


class Matcher:
    """Follows one request's tokens. One thread uses it at a time."""

    def __init__(self, matcher: Any, words: int) -> None:
        self._matcher, self._words = matcher, words

    def copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy(), self._words)

    def mask_after(self, tokens: Sequence[int]) -> NDArray[np.uint32]:
        self._matcher.consume_tokens(tokens)
        bits = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            cause = self._matcher.get_error().strip().partition("\n")[0]
            raise InputError(f"the JSON schema or grammar can't be followed: {cause}")
        return np.frombuffer(bits, np.uint32, self._words)


class Grammar:
    """This is a compiled grammar, which any number of requests may share."""

    def __init__(self, compiler: "GrammarCompiler", matcher: Matcher) -> None:
        self.compiler, self.matcher = compiler, matcher
        self.first_mask = matcher.mask_after([])


class GrammarCompiler:
    """A model has one. Its threads compute the masks, so that a slow one holds up no other request."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, eos_tokens: list[int]) -> None:
        # Most programs have no use for it.
        import llguidance

        if not eos_tokens:
            raise UnsupportedError("structured output ends with an end-of-text token, and the model's files name none")
        try:
            size = max(vocabulary, tokenizer.size)
            self._tokenizer = llguidance.LLTokenizer(tokenizer.to_json(), n_vocab=size, eos_token=eos_tokens)
        except ValueError as error:
            raise UnsupportedError(f"structured output can't use {tokenizer.path}: {first_line(error)}") from error
        self._new_matcher = llguidance.LLMatcher
        self._limits = llguidance.LLParserLimits(verbose_errors=False)
        self._trials = GrammarTrials()
        self._words = -(-vocabulary // 32)
        self.threads = ThreadPoolExecutor(thread_name_prefix="mpkc-mask")

    def from_schema(self, schema: Mapping[str, Any]) -> Grammar:
        return self.from_lark(f"start: {json_rule(schema)}")

    def from_lark(self, lark: str) -> Grammar:
        grammar = self._new_matcher.grammar_from_lark(lark)
        if fault := self._trials.fault_of(grammar):
            raise InputError(f"the JSON schema or grammar can't be compiled: {fault}")
        matcher = self._new_matcher(self._tokenizer, grammar, log_level=0, limits=self._limits)
        return Grammar(self, Matcher(matcher, self._words))
