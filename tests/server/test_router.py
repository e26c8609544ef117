"""Two replicas behind vllm-router, started as docs/server.md says."""

import shutil
import socket
import subprocess
from contextlib import ExitStack, closing, suppress
from functools import partial

import httpx
import pytest
from servers import NAME, Server, eventually, serving

TOOL = {"type": "function", "function": {"name": "halt"}}


def free_port():
    with closing(socket.create_server(("127.0.0.1", 0))) as listener:
        return listener.getsockname()[1]


def is_healthy(url):
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health", trust_env=False).is_success


@pytest.mark.skipif(not shutil.which("vllm-router"), reason="vllm-router is not installed")
def test_a_chat_stays_on_its_replica_and_survives_its_death(chat_folder):
    with ExitStack() as stack:
        replicas = [stack.enter_context(serving(chat_folder, key="secret")) for _ in range(2)]
        ports = [f"--port={(port := free_port())}", f"--prometheus-port={free_port()}"]
        workers = ["--worker-urls", *(replica.url for replica in replicas)]
        options = ["--policy=cache_aware", "--cb-failure-threshold=2", "--log-level=error"]
        process = subprocess.Popen(["vllm-router", *options, *ports, *workers])
        stack.callback(process.wait)
        stack.callback(process.kill)
        router = Server(process, f"http://127.0.0.1:{port}", "secret")
        eventually(lambda: is_healthy(router.url))

        def ask(topic, question, **fields):
            messages = [{"role": "system", "content": topic * 70}, {"role": "user", "content": question}]
            return router.client.chat.completions.create(
                model=NAME, messages=messages, max_tokens=3, temperature=0, **fields
            )

        def hits(answers):
            return [answer.usage.prompt_tokens_details.cached_tokens for answer in answers]

        # For a chat with tools, the router can't fall back on /tokenize.
        for topic, fields in ("x", {}), ("y", {"tool_choice": "none", "tools": [TOOL]}):
            first, *later = hits(ask(topic, question, **fields) for question in "abcdef")
            assert first == 0 < min(later)
        prompts = ("z" * 70 + question for question in "abcdef")
        complete = partial(router.client.completions.create, model=NAME, max_tokens=1)
        assert hits(complete(prompt=prompt) for prompt in prompts) == [0, *[64] * 5]
        before = [replica.metric("prompt_tokens_total") for replica in replicas]
        want = ask("x", "a").choices[0].message.content
        (used,) = (
            one for one, count in zip(replicas, before, strict=True) if one.metric("prompt_tokens_total") > count
        )
        used.process.kill()
        used.process.wait()
        for _ in range(3):
            assert "".join(chunk.choices[0].delta.content or "" for chunk in ask("x", "a", stream=True)) == want
