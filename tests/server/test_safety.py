"""Who may call the server, its limits, and how it ends requests and itself."""

import asyncio
import json
import os
import signal
import socket
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
from commands import fail
from servers import HELLO, LONG, NAME, eventually, serving
from starlette.testclient import TestClient

import mpkc
from mpkc.errors import DeadlineError, DeviceError
from mpkc.server import listener
from mpkc.server.app import make_app
from mpkc.server.settings import Settings

SHORT = {"prompt": [5], "max_tokens": 1}


@pytest.fixture(scope="module")
def server(chat_folder):
    limits = ["--max-queue=1", "--max-body-bytes=5000", "--stall-timeout=0.5"]
    with serving(
        chat_folder, "--allowed-origin=https://app.example", "--allowed-host=proxy.example", *limits
    ) as started:
        yield started


@pytest.fixture
def _slow_answers(arch):
    if arch != "host":
        pytest.skip("a GPU ends the longest answer before the test can act")


def raw_request(server, body, length=None, receive_buffer=None):
    connection = socket.socket()
    if receive_buffer:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    connection.connect(("127.0.0.1", server.port))
    data = json.dumps(body)
    headers = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {length or len(data)}"
    connection.sendall(f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n{data}".encode())
    return connection


def is_idle(server):
    return server.metric("num_requests_running") == server.metric("kv_cache_usage_perc") == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--host=0.0.0.0"], "pass --api-key KEY, or --no-api-key"),
        (["--host="], "pass --api-key KEY, or --no-api-key"),
        (["--host=0.0.0.0", "--api-key="], "must not be empty"),
    ],
)
def test_other_machines_get_in_only_on_purpose(options, message, chat_folder):
    assert message in fail("serve", chat_folder, *options)


def test_a_busy_port_is_named_before_anything_is_compiled(server):
    assert f"port {server.port}: Address already in use" in fail("serve", "absent.onnx", f"--port={server.port}")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "https://evil.example"}, 403),
        ({"origin": "null"}, 403),
        ({"host": "rebound.example:8000"}, 403),
        ({"content-type": "text/plain"}, 415),
        ({"origin": "https://app.example"}, 200),
        ({"host": "proxy.example"}, 200),
        ({"host": "[::1]:8000", "content-type": "application/json; charset=utf-8"}, 200),
    ],
)
def test_a_web_page_cannot_drive_it(headers, status, server):
    response = server.http.post("/v1/completions", json=SHORT, headers=headers)
    assert (response.status_code, "error" in response.json()) == (status, status != 200)
    assert ("access-control-allow-origin" in response.headers) == (headers.get("origin") == "https://app.example")


def test_a_body_is_limited_in_size_and_time(server):
    assert server.http.post("/v1/completions", json={"prompt": "a" * 5000}).status_code == 413
    chunks = iter([b" " * 3000] * 2)
    assert (
        server.http.post("/v1/completions", content=chunks, headers={"content-type": "application/json"}).status_code
        == 413
    )
    with raw_request(server, SHORT, length=100) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 408")


@pytest.mark.usefixtures("_slow_answers")
@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_answers_429_and_clients_that_leave_free_it(stream, server):
    aborted = server.metric("requests_finished_total", finish_reason="abort")
    with raw_request(server, LONG | {"n": 5, "stream": stream}):
        eventually(lambda: (server.metric("num_requests_running"), server.metric("num_requests_waiting")) == (4, 1))
        response = server.http.post("/v1/completions", json=SHORT)
        assert (response.status_code, response.json()["error"]["type"]) == (429, "rate_limit_error")
    eventually(lambda: is_idle(server))
    assert server.metric("requests_finished_total", finish_reason="abort") == aborted + 5
    assert server.http.post("/v1/completions", json=SHORT).status_code == 200


def test_a_client_that_stops_reading_loses_its_place(server):
    # The prompts' log-probabilities fill the sockets' buffers, and the five choices fill the queue.
    body = LONG | {"prompt": [7] * 200, "max_tokens": 800, "echo": True, "logprobs": 20, "stream": True, "n": 5}
    with raw_request(server, body, receive_buffer=1024) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
        eventually(lambda: server.http.post("/v1/completions", json=SHORT).status_code == 200)
        assert b"[DONE]" not in connection.makefile("rb").read()


def test_a_key_is_needed_no_prompt_is_logged_and_sigterm_drains(chat_folder):
    with serving(chat_folder, key="secret") as server, ExitStack() as stack:
        for headers in (
            {"authorization": ""},
            {"authorization": "Bearer secre"},
            {"authorization": "Bearer sécret".encode()},
        ):
            assert server.http.post("/v1/completions", json=SHORT, headers=headers).status_code == 401
        assert [httpx.get(server.url + path, trust_env=False).status_code for path in ("/health", "/metrics")] == [
            200,
            401,
        ]
        assert server.http.post("/v1/completions", json={"prompt": "private", "max_tokens": 9999}).status_code == 400
        stream = stack.enter_context(
            server.client.completions.create(
                model=NAME, prompt="private", max_tokens=150, stream=True, extra_body={"ignore_eos": True}
            )
        )
        next(stream)
        server.process.send_signal(signal.SIGTERM)
        assert [chunk.choices[0].finish_reason for chunk in stream][-1] == "length"
        assert (server.process.wait(60), server.process.stderr.read()) == (0, "")


@pytest.mark.usefixtures("_slow_answers")
@pytest.mark.parametrize(("error", "later"), [(DeadlineError("stuck"), 200), (DeviceError("lost"), 503)])
@pytest.mark.parametrize(("good_polls", "stream"), [(0, True), (1, True), (1, False)])
def test_a_kernel_fault_fails_its_request_and_decides_the_health(
    error, later, good_polls, stream, chat_folder, monkeypatch
):
    app = make_app(mpkc.load(chat_folder), Settings(NAME, None, (), (), 4, 5000, 30, 30), is_on_loopback=False)
    poll, outcomes = mpkc.Generation.poll, [True] * good_polls

    def failing_poll(generation):
        if outcomes and outcomes.pop():
            return poll(generation)
        generation.cancel()
        raise error

    with TestClient(app) as client:
        with monkeypatch.context() as patch:
            patch.setattr(mpkc.Generation, "poll", failing_poll)
            response = client.post("/v1/completions", json=LONG | {"stream": stream})
        assert f'"message":"{error}","type":"server_error"' in response.text
        assert response.status_code == (200 if stream else 500)
        assert client.get("/health").status_code == client.post("/v1/completions", json=SHORT).status_code == later


def test_it_serves_a_model_split_over_ranks_and_notices_the_loss_of_one(arch, chat_source, chat_folder):
    fields = {
        "model": NAME,
        "messages": [{"role": "user", "content": "n湖🙂é" * 20}],
        "max_tokens": 4,
        "temperature": 0,
    }
    with serving(chat_source, f"--arch={arch}", "--tp=2", "--max-batch=1", "--dtype=fp16", "--deadline=60") as server:
        answers = [
            server.client.chat.completions.create(**fields, logprobs=True, frequency_penalty=1) for _ in range(2)
        ]
        want = mpkc.load(chat_folder).chat(fields["messages"], 4, temperature=0, frequency_penalty=1, logprobs=0)
        assert [answer.choices[0].message.content for answer in answers] == [want.result()] * 2
        got = [entry.logprob for entry in answers[1].choices[0].logprobs.content]
        assert got == pytest.approx([logprob.logprob for logprob in want.logprobs], abs=0.02)
        assert answers[1].usage.prompt_tokens_details.cached_tokens
        assert server.client.models.list().data[0].max_model_len == 2048

        (follower,) = Path(f"/proc/{server.process.pid}/task/{server.process.pid}/children").read_text().split()
        os.kill(int(follower), signal.SIGKILL)
        assert server.http.post("/v1/chat/completions", json={"messages": HELLO}).status_code == 500
        assert server.http.get("/health").status_code == 503


def test_a_burst_of_clients_is_accepted_in_a_few_turns_of_the_event_loop(chat_folder, monkeypatch):
    turns = 0

    async def count_turns(server):
        nonlocal turns
        with ExitStack() as clients:
            for _ in range(64):
                clients.enter_context(socket.create_connection(bound.getsockname()))
            while len(server.server_state.connections) < 64 and turns < 100:
                await asyncio.sleep(0)
                turns += 1

    monkeypatch.setattr(listener.uvicorn.Server, "main_loop", count_turns)
    with listener.bind("127.0.0.1", 0, may_be_public=False) as bound:
        listener.run_server(mpkc.load(chat_folder), Settings(NAME, None, (), (), 4, 5000, 30, 30), bound)
    assert 0 < turns < 10
