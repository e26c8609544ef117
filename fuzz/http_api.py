"""Serves a small compiled chat model, and sends it requests that are drawn from its own /openapi.json.

A request that is random throughout is nearly always refused by its first field. So each one here starts as a valid
request, gets a few fields from the schema, and may then be damaged. It needs mpkc's [fuzz] extra.
"""

import argparse
import copy
import json
import random
import re
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import httpx
from damage import damage
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from hypothesis_jsonschema import from_schema

MAX_SECONDS = 120
MAX_TOKENS, MAX_CHOICES = 6, 3  # Larger values only make a run slow.
FIELDS = {"city": {"type": "string", "pattern": "^[a-z]+$"}, "days": {"type": "array", "items": {"enum": [1, 2.5]}}}
SCHEMA = {"type": "object", "properties": FIELDS, "required": ["city"], "additionalProperties": False}
TOOL = {"type": "function", "function": {"name": "weather", "description": "", "parameters": SCHEMA, "strict": False}}
CALL = {"id": "call12345", "type": "function", "function": {"name": "weather", "arguments": '{"city": "oslo"}'}}
QUESTION = {"role": "user", "content": [{"type": "text", "text": "the cat"}]}
TURNS = [
    QUESTION,
    {"role": "assistant", "content": None, "reasoning_content": "hm", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": CALL["id"], "content": "rain"},
]
FORMAT = {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA}}
VALID_REQUESTS: list[tuple[str, dict[str, Any]]] = [
    ("/v1/chat/completions", {"messages": [{"role": "system", "content": "hat"}, QUESTION], "stream": True}),
    ("/v1/chat/completions", {"messages": TURNS, "tools": [TOOL], "chat_template_kwargs": {"enable_thinking": True}}),
    ("/v1/chat/completions", {"messages": [QUESTION], "tools": [TOOL], "tool_choice": "required"}),
    ("/v1/chat/completions", {"messages": [QUESTION], "response_format": FORMAT, "logprobs": True, "top_logprobs": 2}),
    ("/v1/completions", {"prompt": "the cat", "stop": ["a"], "logit_bias": {"5": 3}, "seed": 1, "stream": True}),
    ("/v1/completions", {"prompt": [[5, 6], [7]], "echo": True, "logprobs": 1, "temperature": 1, "top_p": 0.5}),
    ("/v1/completions", {"prompt": ["the"], "structured_outputs": {"regex": "[a-c]+"}, "stop_token_ids": [9]}),
    ("/tokenize", {"prompt": "the cat"}),
    ("/detokenize", {"tokens": [5, 6]}),
]


def field_strategies(api: dict[str, Any], path: str) -> dict[str, Any]:
    reference = api["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]["$ref"]
    fields = api["components"]["schemas"][reference.rpartition("/")[2]]["properties"]
    return {name: from_schema(field | {"components": api["components"]}) for name, field in fields.items()}


def outcome(client: httpx.Client, path: str, body: dict[str, Any]) -> str:
    """Returns "answered", "refused", or a fault."""
    try:
        response = client.post(path, content=json.dumps(body), headers={"content-type": "application/json"})
    except httpx.TransportError as error:
        return type(error).__name__
    if response.is_client_error and response.json()["error"]["message"]:
        return "refused"
    if not response.is_success:
        return f"{response.status_code} {response.text}"
    if response.headers["content-type"].startswith("text/event-stream"):
        *events, last = response.text.removesuffix("\n\n").split("\n\n")
        if last != "data: [DONE]" or any("error" in json.loads(event.removeprefix("data:")) for event in events):
            return f"a stream ended with {response.text[-200:]}"
    return "answered"


def fuzz(client: httpx.Client, runs: int, first_seed: int) -> Counter[str]:
    api, counts = client.get("/openapi.json").json(), Counter[str]()
    strategies = {path: field_strategies(api, path) for path in dict(VALID_REQUESTS)}

    @seed(first_seed)
    @settings(
        max_examples=runs, deadline=None, database=None, phases=[Phase.generate], suppress_health_check=[*HealthCheck]
    )
    @given(st.data(), st.randoms(use_true_random=True))
    def send_one(data: st.DataObject, rng: random.Random) -> None:
        path, body = copy.deepcopy(rng.choice(VALID_REQUESTS))
        for name in rng.choices(sorted(strategies[path]), k=rng.randrange(4)):
            body[name] = data.draw(strategies[path][name])
        if rng.random() < 0.5:
            damage(body, rng)
        if path.endswith("completions"):
            body["max_tokens"] = body.get("max_tokens") or MAX_TOKENS
            for name, limit in (("max_tokens", MAX_TOKENS), ("max_completion_tokens", MAX_TOKENS), ("n", MAX_CHOICES)):
                if type(body.get(name)) is int and limit < body[name] < 2**31:
                    body[name] = limit
        counts[result := outcome(client, path, body)] += 1
        if result not in ("answered", "refused") and counts[result] == 1:
            print(f"{result}\n  for {path} {json.dumps(body)}", flush=True)

    send_one()
    time.sleep(1)
    if "ConnectError" not in counts and "\nmpkc:kv_cache_usage_perc 0.0\n" not in client.get("/metrics").text:
        counts["KV pages stayed in use"] += 1
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a compiled model with a chat template")
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    command = [sys.executable, "-m", "mpkc", "serve", str(options.folder), "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr
        try:
            url = next(match[1] for line in server.stderr if (match := re.search(r"at (http://\S+)/v1", line)))
            with httpx.Client(base_url=url, timeout=MAX_SECONDS, trust_env=False) as client:
                counts = fuzz(client, options.runs, options.seed)
        finally:
            server.terminate()
            sys.stderr.write(server.stderr.read())
    print(json.dumps(counts))
    return int(bool(counts.keys() - {"answered", "refused"}))


if __name__ == "__main__":
    sys.exit(main())
