"""The routes."""

import time
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from quantkit.errors import QuantkitError, TooLongError
from quantkit.server.answers import Answer
from quantkit.server.engine import Engine
from quantkit.server.errors import ApiError
from quantkit.server.guard import Access, parsed
from quantkit.server.jobs import chat_choices, text_choices
from quantkit.server.requests import Chat, Completion, Detokenize, Tokenize

PAGE = Path(__file__).with_name("page")
MEDIA = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
LEAST_BODY_BYTES, BODY_BYTES_PER_TOKEN, MOST_BODY_BYTES = 2**20, 32, 2**24


def create_app(engine: Engine, name: str, access: Access) -> FastAPI:
    app = FastAPI(openapi_url=None)
    if access.origins:
        app.add_middleware(CORSMiddleware, allow_origins=access.origins, allow_methods=["*"], allow_headers=["*"])
    for kind in (ApiError, QuantkitError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)
    app.include_router(_api(engine, name), dependencies=[Depends(access)])

    @app.get("/health")
    async def health() -> dict[str, Any]:
        return {"status": "ok", "running": len(engine.running), "waiting": len(engine.waiting)}

    for path in PAGE.iterdir():

        async def page(_: Request, path: Path = path) -> Response:
            return Response(path.read_bytes(), headers=PAGE_HEADERS, media_type=MEDIA[path.suffix])

        app.add_route("/" if path.suffix == ".html" else f"/{path.name}", page)
    return app


def _api(engine: Engine, name: str) -> APIRouter:
    api, tokenizer, context = APIRouter(), engine.model.tokenizer, engine.model.checkpoint.context
    limit = min(max(LEAST_BODY_BYTES, BODY_BYTES_PER_TOKEN * context), MOST_BODY_BYTES)
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "quantkit"}
    card["max_model_len"] = min(context, engine.batcher.most_tokens)

    @api.post("/v1/chat/completions")
    async def chat() -> Response:
        return Answer(engine, name, Chat, chat_choices, limit)

    @api.post("/v1/completions")
    async def complete() -> Response:
        return Answer(engine, name, Completion, text_choices, limit)

    @api.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @api.get("/v1/models/{asked:path}")
    async def model(asked: str) -> dict[str, Any]:
        if asked != name:
            raise ApiError(404, f"This server has only the model {name}.", "model_not_found")
        return card

    @api.get("/tokenizer_info")
    async def tokenizer_info() -> dict[str, Any]:
        return (
            dict.fromkeys(("bos_token", "eos_token", "pad_token"))
            | tokenizer.special
            | {"chat_template": tokenizer.chat_template}
        )

    @api.post("/tokenize")
    async def tokenize(request: Request) -> dict[str, Any]:
        with engine.place():
            asked = await parsed(request, Tokenize, limit)
            encode = tokenizer.encode if asked.add_special_tokens else tokenizer.encode_piece
            tokens = await run_in_threadpool(encode, asked.prompt)
        return {"tokens": tokens, "count": len(tokens), "max_model_len": card["max_model_len"]}

    @api.post("/detokenize")
    async def detokenize(request: Request) -> dict[str, Any]:
        with engine.place():
            return {
                "prompt": await run_in_threadpool(tokenizer.decode, (await parsed(request, Detokenize, limit)).tokens)
            }

    return api


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, QuantkitError):
        error = ApiError(400, str(error), "context_length_exceeded" if isinstance(error, TooLongError) else None)
    elif isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}. Use POST /v1/chat/completions or /v1/completions.")
    elif isinstance(error, ClientDisconnect):
        error = ApiError(400, "The request ended early.")
    return (error if isinstance(error, ApiError) else ApiError(500, "The server failed. Its log says why.")).response
