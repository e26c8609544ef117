"""Defines the routes. FastAPI runs those that aren't async on its threads."""

import time
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

from mpkc.errors import MpkcError
from mpkc.runtime.model import Model
from mpkc.server.answering import Answering
from mpkc.server.chat.completion import ChatCompletion
from mpkc.server.chat.messages import chat_prompt
from mpkc.server.completions import Completion
from mpkc.server.errors import ApiError, json_response
from mpkc.server.guards import OPEN_PATH, Guards
from mpkc.server.protocol import ChatRequest, CompletionRequest, DetokenizeRequest, TokenizeRequest
from mpkc.server.service import Service
from mpkc.server.settings import Settings


def make_app(model: Model, settings: Settings, is_on_loopback: bool) -> FastAPI:
    service = Service(model, settings)
    card = {
        "id": settings.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "mpkc",
        "max_model_len": model.max_context,
    }
    # FastAPI's pages of documentation would load scripts from other sites.
    app = FastAPI(title="mpkc", docs_url=None, redoc_url=None)
    app.add_middleware(Guards, settings=settings, is_on_loopback=is_on_loopback)
    if origins := settings.allowed_origins:
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["GET", "POST"], allow_headers=["*"])
    for kind in (MpkcError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _report)

    @app.post("/v1/chat/completions")
    async def chat_completions(body: ChatRequest, request: Request) -> Response:
        return Answering(ChatCompletion(service, body), len(await request.body()))

    @app.post("/v1/completions")
    async def completions(body: CompletionRequest, request: Request) -> Response:
        return Answering(Completion(service, body), len(await request.body()))

    # A router asks for a request's tokens at these two, to find the replica that has its prefix.
    @app.post("/v1/chat/completions/render")
    def render_chat(body: ChatRequest) -> Response:
        service.require_name(body.model)
        return json_response({"token_ids": chat_prompt(service.tokenizer, body, body.cache_salt).tolist()})

    @app.post("/v1/completions/render")
    def render_prompts(body: CompletionRequest) -> Response:
        return json_response([{"token_ids": tokens} for tokens in Completion(service, body).encode_prompts()])

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        service.require_name(name)
        return json_response(card)

    @app.post("/tokenize")
    def tokenize(body: TokenizeRequest) -> Response:
        service.require_name(body.model)
        if body.prompt is None:
            tokens = chat_prompt(service.tokenizer, body).tolist()
        else:
            tokens = service.tokenizer.encode(body.prompt, body.add_special_tokens is not False)
        return json_response({"count": len(tokens), "max_model_len": model.max_context, "tokens": tokens})

    @app.post("/detokenize")
    def detokenize(body: DetokenizeRequest) -> Response:
        service.require_name(body.model)
        return json_response({"prompt": service.tokenizer.decode(body.tokens)})

    @app.get(OPEN_PATH)
    async def health() -> Response:
        service.require_health()
        return Response()

    @app.get("/metrics")
    def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


async def _report(request: Request, error: Exception) -> Response:
    if isinstance(error, MpkcError):
        return ApiError.of(error).response()
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, f"{request.method} {request.url.path}: {error.detail}").response()
    if isinstance(error, RequestValidationError):
        return _invalid_field(error.errors()[0]).response()
    return ApiError(500, f"a fault in mpkc: {type(error).__name__}").response()


def _invalid_field(detail: dict[str, Any]) -> ApiError:
    if detail["type"] == "json_invalid":
        return ApiError(400, f"the body is not JSON: {detail['ctx']['error']} at character {detail['loc'][1]}")
    _, *path = map(str, detail["loc"])
    place, param = ".".join(path) or "the body", path[0] if path else None
    if detail["type"] == "extra_forbidden":
        return ApiError(400, f"'{place}' is not supported, or not with this value", param, "unsupported_parameter")
    return ApiError(400, f"{place}: {detail['msg']}", param)
