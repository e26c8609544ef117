"""Loads a server for five minutes from 64 clients, with speculation, prefix hits, schemas and clients that leave early.

It fails if a request errs or hangs, if KV pages stay in use, if memory grows, or if a fixed prompt's answer changes.
"""

import asyncio
import json
import re
import sys
import time
from typing import Any
from urllib.request import Request, urlopen

from artifacts import NAMES, SHAPES, artifact, make_parser, parse_for_gpu, print_heading, print_row
from server import SCHEMA, add_tokenizer, random_prompt, rng, serving, stream

CLIENTS, PARTS, HANG_SECONDS = 64, 5, 60
KV_POSITIONS = 33024  # The prefix cache fills this, and then has to evict.
MAX_GROWTH = 1.03  # This bounds the server's memory after the last part, against that after the second.
FIELDS: list[dict[str, Any]] = [
    {},
    {},
    {"temperature": 1, "top_p": 0.9, "n": 2},
    {"presence_penalty": 1, "logprobs": 2},
    {"response_format": SCHEMA},
]
COUNTERS = ("prefix_cache_hits", "spec_decode_num_draft_tokens", "spec_decode_num_accepted_tokens")


async def load(port: int, seconds: float, stems: list[list[int]]) -> int:
    """Returns the number of requests. Half of them are left by their client."""
    end, requests = time.monotonic() + seconds, 0

    async def client() -> None:
        nonlocal requests
        while time.monotonic() < end:
            prompt = rng.choice(stems)[: rng.randrange(400)] + random_prompt(rng.randint(1, 70))
            fields = rng.choice(FIELDS) | {"prompt": prompt, "max_tokens": rng.choice([6, 6, 40])}
            await asyncio.wait_for(stream(port, rng.choice([None, None, None, 0, 1, 3]), **fields), HANG_SECONDS)
            requests += 1

    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    return requests


def metrics_when_idle(port: int) -> dict[str, float]:
    deadline = time.monotonic() + HANG_SECONDS
    while time.monotonic() < deadline:
        time.sleep(0.2)
        with urlopen(f"http://127.0.0.1:{port}/metrics", timeout=HANG_SECONDS) as response:
            lines = re.findall(r"^(?:mpkc:)?(\S+) (\S+)$", response.read().decode(), re.MULTILINE)
        metrics = {name: float(value) for name, value in lines}
        if metrics["kv_cache_usage_perc"] == metrics["num_requests_running"] == metrics["num_requests_waiting"] == 0:
            return metrics
    sys.exit("requests or KV pages were left after the last client had gone")


def fixed_answer(port: int) -> Any:
    """The prompt is shorter than a KV page, so it never hits the prefix cache, and its logits must repeat exactly."""
    body = json.dumps({"prompt": list(range(40)), "max_tokens": 8, "temperature": 0, "logprobs": 3}).encode()
    request = Request(f"http://127.0.0.1:{port}/v1/completions", body, {"Content-Type": "application/json"})
    with urlopen(request, timeout=HANG_SECONDS) as response:
        return json.load(response)["choices"]


def soak(port: int, seconds: float) -> bool:
    stems, first_answer, megabytes, requests = [random_prompt(400) for _ in range(100)], fixed_answer(port), [], 0
    print_heading("Requests", "Prefix hits, tokens", "Drafts", "Accepted", "Resident MB")
    for _ in range(PARTS):
        requests += asyncio.run(load(port, seconds / PARTS, stems))
        metrics = metrics_when_idle(port)
        megabytes.append(metrics["process_resident_memory_bytes"] / 1e6)
        counts = [int(metrics[f"{name}_total"]) for name in COUNTERS]
        print_row(*(f"{count:,}" for count in (requests, *counts)), f"{megabytes[-1]:.0f}")
    checks = {
        "there were prefix hits and drafts": all(counts[:2]),
        "the memory stayed flat": megabytes[-1] < MAX_GROWTH * megabytes[1],
        "the fixed prompt has the same answer": fixed_answer(port) == first_answer,
    }
    for claim, holds in checks.items():
        print(f"{claim}: {holds}")
    return all(checks.values())


def main() -> int:
    parser = make_parser(__doc__, NAMES[:1])
    parser.add_argument("--draft", default="lookup", choices=["lookup", "qwen3-8b-dflash"])
    parser.add_argument("--seconds", type=float, default=300)
    options, passed = parse_for_gpu(parser), True
    for name in options.models:
        draft = options.draft if options.draft == "lookup" else SHAPES / options.draft
        folder = artifact(name, options.compiled, max_batch=CLIENTS, draft=draft)
        add_tokenizer(folder)
        with serving(folder, "--speculate=always", kv_positions=KV_POSITIONS) as port:
            passed &= soak(port, options.seconds)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
