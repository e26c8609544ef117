"""Defines a request to a decoder, and checks its fields."""

from array import array
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, TypeAlias, TypedDict

from mpkc.errors import InputError
from mpkc.runtime.handles import ModelHandle, handle_of
from mpkc.runtime.text.grammar import Grammar
from mpkc.support.arguments import (
    as_flag,
    as_integer,
    as_iterator,
    as_number,
    as_text,
    as_tokens,
    nth_seed,
    public,
    require_range,
    wrong,
)

Tokens: TypeAlias = Sequence[int]

MAX_STOP_STRINGS, MAX_STOP_CHARACTERS = 16, 256
MAX_TOP_LOGPROBS = 20


@dataclass(frozen=True)
class Request:
    """docs/serving.md describes the fields."""

    tokens: Tokens
    max_new_tokens: int = 32
    stop_tokens: Tokens = ()
    ignore_eos: bool = False  # Generation goes on past the model's own end-of-text tokens.
    temperature: float = 0  # A temperature of 0 is greedy.
    top_k: int = 0  # A value of 0 keeps all tokens.
    top_p: float = 1
    seed: int | None = None  # None takes a random seed.
    stop: str | Sequence[str] = ()  # The request ends with the token that completes one of these in its text.
    min_p: float = 0
    repetition_penalty: float = 1
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: Mapping[int, float] | Mapping[str, float] | None = None  # JSON has the tokens as strings.
    logprobs: int | None = None  # A number asks for each new token's log-probability, and for that many top ones.
    prompt_logprobs: int | None = None
    json_schema: Mapping[str, Any] | None = None
    grammar: str | Grammar | None = None  # A string is in llguidance's dialect of Lark.
    cache_salt: str | None = None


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
    stop: str | Sequence[str]
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    logprobs: int | None
    prompt_logprobs: int | None
    json_schema: Mapping[str, Any] | None
    grammar: str | Grammar | None
    cache_salt: str | None


def checked_request(model: ModelHandle, request: Request) -> Request:
    """Gives the request in plain types, with its grammar compiled. The library checks what depends on the model."""
    handle_of(model)
    if not isinstance(request, Request):
        raise wrong("request", "an mpkc.Request", request)
    if not 0 < (top_p := as_number("top_p", request.top_p)) <= 1:
        raise InputError(f"top_p must be above 0 and at most 1, not {request.top_p}")
    if (repetition_penalty := as_number("repetition_penalty", request.repetition_penalty)) <= 0:
        raise InputError(f"repetition_penalty must be above 0, not {request.repetition_penalty}")
    stop_tokens = list(request.stop_tokens) if isinstance(request.stop_tokens, Set) else request.stop_tokens
    grammar = _grammar(model, request)
    return Request(
        tokens=_packed(request.tokens),
        max_new_tokens=as_integer("max_new_tokens", request.max_new_tokens),
        stop_tokens=as_tokens(stop_tokens, "stop_tokens"),
        # A grammar that is complete allows nothing but the end of the text.
        ignore_eos=as_flag("ignore_eos", request.ignore_eos) and not grammar,
        temperature=as_number("the temperature", request.temperature),
        top_k=as_integer("top_k", request.top_k),
        top_p=top_p,
        seed=None if request.seed is None else nth_seed(request.seed, 0),
        stop=stop_strings(request.stop),
        min_p=as_number("min_p", request.min_p),
        repetition_penalty=repetition_penalty,
        presence_penalty=as_number("presence_penalty", request.presence_penalty),
        frequency_penalty=as_number("frequency_penalty", request.frequency_penalty),
        logit_bias=_logit_bias(request.logit_bias),
        logprobs=_top_count("logprobs", request.logprobs),
        prompt_logprobs=_top_count("prompt_logprobs", request.prompt_logprobs),
        grammar=grammar,
        cache_salt=None if request.cache_salt is None else as_text("cache_salt", request.cache_salt),
    )


def _packed(tokens: Tokens) -> "array[int]":
    """An array of int32 needs no check, and no Python object for each token. A long prompt's would delay its answer."""
    is_packed = isinstance(tokens, array) and tokens.typecode == "i"
    return array("i", tokens if is_packed else as_tokens(tokens, "prompt's tokens"))


def stop_strings(given: str | Iterable[str]) -> tuple[str, ...]:
    strings = (given,) if isinstance(given, str) else tuple(as_iterator("stop", given, "strings"))
    if len(strings) > MAX_STOP_STRINGS:
        raise InputError(f"a request may have {MAX_STOP_STRINGS} stop strings, and this has {len(strings)}")
    for string in strings:
        if not isinstance(string, str) or not 0 < len(string) <= MAX_STOP_CHARACTERS:
            raise wrong("each of stop", f"a string of 1 to {MAX_STOP_CHARACTERS} characters", string)
    return strings


def _logit_bias(given: object) -> dict[int, float]:
    if not isinstance(given, Mapping | None):
        raise wrong("logit_bias", "a mapping from tokens to numbers", given)
    biases = {}
    for key, bias in (given or {}).items():
        is_digits = isinstance(key, str) and key.isdecimal() and len(key) <= 10
        token = as_integer("each token of logit_bias", int(key) if is_digits else key)
        if token in biases:
            raise InputError(f"logit_bias has the token {token} twice")
        biases[token] = as_number("each logit_bias", bias)
    return biases


def _top_count(name: str, given: object) -> int | None:
    """True asks for the tokens' own log-probabilities alone, as in OpenAI's chat API."""
    if isinstance(given, bool | None):
        return 0 if given else None
    return require_range(name, given, 0, MAX_TOP_LOGPROBS)


def _grammar(model: ModelHandle, request: Request) -> Grammar | None:
    if request.json_schema is not None:
        if request.grammar is not None:
            raise InputError("a request may have a json_schema or a grammar, not both")
        return model._grammars.from_schema(request.json_schema)
    if isinstance(request.grammar, str):
        return model._grammars.from_lark(as_text("grammar", request.grammar))
    if request.grammar is None or isinstance(request.grammar, Grammar):
        return request.grammar
    raise wrong("grammar", "a string", request.grammar)
