"""Answers follow a JSON schema or a grammar, and one request's mask holds up no other."""

import json
import random
import re
import threading

import jsonschema
import numpy as np
import pytest
import torch
from models import serve_all
from transformers import AutoModelForCausalLM

import mpkc
from mpkc import Request
from mpkc.errors import InputError
from mpkc.runtime.text import grammar_trial
from mpkc.runtime.text.grammar import Matcher


@pytest.fixture(scope="module")
def model(chat_folder):
    return mpkc.load(chat_folder, fill="nan")


def random_schema(rng, depth=2):
    """Its instances are short, because random weights never choose to end one."""
    kind = rng.choice(["enum", "integer", "string", "pattern", "boolean", *["object", "array", "anyOf"] * depth])
    if kind == "object":
        properties = {name: random_schema(rng, depth - 1) for name in rng.sample(["a", "湖", 'q"'], rng.randint(1, 2))}
        return {
            "type": "object",
            "properties": properties,
            "required": list(properties)[:1],
            "additionalProperties": False,
        }
    if kind == "array":
        return {"type": "array", "items": random_schema(rng, depth - 1), "minItems": rng.randint(0, 1), "maxItems": 2}
    if kind == "anyOf":
        return {"anyOf": [random_schema(rng, depth - 1), {"type": "null"}]}
    return {
        "enum": {"enum": rng.sample(["the cat", "🙂", 1.5, None, "a\nb"], 2)},
        "integer": {"type": "integer", "minimum": rng.randint(-20, 0), "maximum": rng.randint(1, 300)},
        "string": {"type": "string", "minLength": 1, "maxLength": rng.randint(1, 3)},
        "pattern": {"type": "string", "pattern": "^[a-c]{2}[0-9]$"},
        "boolean": {"type": "boolean"},
    }[kind]


@pytest.mark.parametrize("first_seed", range(0, 200, 40))
@pytest.mark.thorough(every=5)
def test_seeded_schemas_give_valid_json(first_seed, model):
    schemas = [random_schema(random.Random(seed)) for seed in range(first_seed, first_seed + 40)]
    spaces = {token: -4 for token in range(model.vocabulary) if model.tokenizer.token_bytes(token).isspace()}
    requests = [
        Request([5], 600, temperature=1, seed=seed, json_schema=schema, ignore_eos=True, logit_bias=spaces)
        for seed, schema in enumerate(schemas, first_seed)
    ]
    for schema, tokens, last in zip(schemas, *serve_all(model, requests), strict=True):
        assert last.finish_reason == "stop"
        jsonschema.validate(json.loads(model.tokenizer.decode(tokens)), schema)


def test_whitespace_cannot_go_on_forever(model):
    schema = {"type": "array", "maxItems": 0}
    (tokens,) = model.generate([[5]], 100, json_schema=schema, logit_bias={model.tokenizer.encode("\n")[0]: 50})
    assert json.loads(model.tokenizer.decode(tokens)) == []


def test_greedy_tokens_are_the_best_that_a_regular_expression_allows(model, chat_source):
    """The reference tries each token on a pattern for the prefixes, and takes its logits from transformers."""
    (tokens,) = model.generate([[5, 6]], 20, grammar="start: /[a-f]{3}-[0-9]{2}/")
    assert re.fullmatch("[a-f]{3}-[0-9]{2}", model.tokenizer.decode(tokens))
    rows = AutoModelForCausalLM.from_pretrained(chat_source)(torch.tensor([[5, 6, *tokens]])).logits[0, 1:].numpy()
    pieces, text = [model.tokenizer.token_bytes(token) for token in range(model.vocabulary)], b""
    for token, row in zip(tokens[:-1], rows, strict=False):
        allowed = [piece and re.fullmatch(rb"[a-f]{1,3}|[a-f]{3}-[0-9]{0,2}", text + piece) for piece in pieces]
        assert row[np.array(list(map(bool, allowed)))].max() - row[token] < 0.02
        text += pieces[token]


def test_a_late_mask_stalls_only_its_own_request_and_changes_no_token(model, monkeypatch):
    request = Request([5] * 62, 6, grammar="start: /[a-z]{30}/", temperature=1, seed=1, presence_penalty=2, logprobs=0)
    (punctual,), _ = serve_all(model, [request])
    gate, mask_after = threading.Semaphore(0), Matcher.mask_after
    monkeypatch.setattr(
        Matcher, "mask_after", lambda self, tokens: (tokens and gate.acquire(), mask_after(self, tokens))[1]
    )
    generation = model.submit(request)
    for count in range(1, 6):
        while len(generation.tokens) < count:
            generation.poll()
        assert len(model.generate([[7]], 3, ignore_eos=True)[0]) == 3
        assert generation.poll() == []
        gate.release()
    assert generation.result() == punctual == [logprob.token for logprob in generation.logprobs]


def test_a_mask_that_fails_ends_its_request_with_the_cause(model, monkeypatch):
    generation = model.submit(Request([5], 9, grammar="start: /[a-z]{30}/"))
    monkeypatch.setattr(Matcher, "mask_after", lambda self, tokens: np.zeros(-(-model.vocabulary // 32), np.uint32))
    with pytest.raises(InputError, match="the mask allows no token"):
        generation.result()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"json_schema": {"$ref": "http://127.0.0.1:9/schema"}}, "127.0.0.1:9/schema"),
        ({"json_schema": {"const": {1, 2}}}, "not JSON"),
        ({"json_schema": "{}"}, "a mapping"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "start: /a/", "json_schema": {}}, "not both"),
    ],
)
def test_what_cannot_be_enforced_is_refused(fields, message, model):
    with pytest.raises(InputError, match=message):
        model.generate([[5]], 1, **fields)


def chain_of_references(length):
    links = {f"a{number}": {"$ref": f"#/$defs/a{number + 1}"} for number in range(length)}
    return {"$defs": links | {f"a{length}": {"type": "null"}}, "$ref": "#/$defs/a0"}


@pytest.mark.parametrize(
    "fields",
    [
        {"json_schema": {"enum": [1, -(2**63)]}},
        {"json_schema": chain_of_references(6000)},
        {"grammar": "start: </s> | A0\n" + "".join(f"A{n}: A{n + 1}\n" for n in range(15000)) + 'A15000: "a"'},
    ],
    ids=["a large number", "a chain of references", "a chain of terminals"],
)
def test_a_grammar_that_would_crash_llguidance_is_refused(fields, model):
    with pytest.raises(InputError, match="overflows llguidance's stack"):
        model.generate([[5]], 1, **fields)
    (tokens,) = model.generate([[5]], 9, json_schema=chain_of_references(100))
    assert model.tokenizer.decode(tokens) == "null"


def test_a_grammar_that_takes_too_long_is_refused(model, monkeypatch):
    monkeypatch.setattr(grammar_trial, "MAX_CPU_SECONDS", 0.05)
    with pytest.raises(InputError, match=r"takes llguidance more than 0\.05 seconds"):
        model.generate([[5]], 1, json_schema={"properties": {str(number): {} for number in range(20000)}})
