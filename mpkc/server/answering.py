"""Runs an exchange, and sends its answer. Its requests are cancelled as soon as the client leaves or stalls."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from mpkc.errors import MpkcError
from mpkc.server.errors import ApiError, json_response, to_json
from mpkc.server.exchange import Delta, Exchange

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


# A prompt of this size is encoded in about 20 ms at most.
_MAX_QUICK_BODY_BYTES = 1 << 16


class Answering(Response):
    def __init__(self, exchange: Exchange, body_bytes: int) -> None:
        super().__init__()
        self._exchange = exchange
        self._is_quick = body_bytes <= _MAX_QUICK_BODY_BYTES and not exchange.may_compile_grammar()
        self._has_started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            self._has_started = True
            async with asyncio.timeout(self._exchange.service.settings.stall_timeout):
                await send(message)

        async def answer() -> None:
            # Returning without a whole response closes the connection.
            with suppress(TimeoutError):
                await self._answer(scope, receive, send_in_time)

        # The body has been read, so the next message is the one that says that the client has left.
        work, departure = asyncio.ensure_future(answer()), asyncio.ensure_future(receive())
        try:
            await asyncio.wait([work, departure], return_when=asyncio.FIRST_COMPLETED)
        finally:
            work.cancel()
            departure.cancel()
            await asyncio.wait([work, departure])
        if not work.cancelled():
            work.result()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with aclosing(self._deltas()) as batches:
                if self._exchange.body.stream:
                    await self._stream(batches, send)
                    return
                whole = await _joined(batches)
            response = await asyncio.to_thread(self._describe_all, whole)
        except MpkcError as error:
            if self._has_started:
                await _send_events(send, [ApiError.of(error).body()], is_last=True)
                return
            response = ApiError.of(error).response()
        await response(scope, receive, send)

    async def _deltas(self) -> AsyncGenerator[list[Delta], None]:
        """Yields all that has come since the last time, so a busy server sends fewer and larger pieces.

        The first list is empty, and says that the model has accepted the requests.
        """
        exchange, service = self._exchange, self._exchange.service
        service.require_health()
        # Waking another thread and being woken by it would delay the first token, for nobody's gain.
        prepares_here = self._is_quick and service.is_idle
        with service.room_for(exchange.choice_count):
            if prepares_here:
                exchange.prepare()
            else:
                await asyncio.to_thread(exchange.prepare)
            with service.model.submit_async(choice.request for choice in exchange.choices) as updates:
                try:
                    yield []
                    while batch := await updates.next_batch():
                        deltas = []
                        for update in batch:
                            if not exchange.choices[update.index].has_ended:
                                deltas.append(exchange.take(update))
                                if deltas[-1].finish_reason:
                                    updates.cancel(update.index)
                        yield deltas
                finally:
                    exchange.end("abort")

    async def _stream(self, batches: AsyncGenerator[list[Delta], None], send: Send) -> None:
        exchange, options = self._exchange, self._exchange.body.stream_options
        async for deltas in batches:
            # The headers go out while the prompt runs. A refused request has raised its error before that.
            if not self._has_started:
                await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            choices = filter(None, map(exchange.describe, deltas))
            if chunks := [exchange.message([choice], options.continuous_usage_stats) for choice in choices]:
                await _send_events(send, chunks)
        await _send_events(send, [exchange.message([], True)] if options.include_usage else [], is_last=True)

    def _describe_all(self, whole: list[Delta]) -> Response:
        return json_response(self._exchange.message([self._exchange.describe(delta) for delta in whole], True))


async def _joined(batches: AsyncGenerator[list[Delta], None]) -> list[Delta]:
    whole: dict[int, Delta] = {}
    async for deltas in batches:
        for delta in deltas:
            if (first := whole.setdefault(delta.index, delta)) is not delta:
                first.text += delta.text
                first.logprobs += delta.logprobs
                first.finish_reason = delta.finish_reason
    return [whole[index] for index in sorted(whole)]


async def _send_events(send: Send, events: list[dict[str, Any]], is_last: bool = False) -> None:
    text = "".join(f"data: {to_json(event)}\n\n" for event in events) + ("data: [DONE]\n\n" if is_last else "")
    await send({"type": "http.response.body", "body": text.encode(), "more_body": not is_last})
