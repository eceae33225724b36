"""The retrieval server. It speaks Search-R1's protocol: POST /retrieve."""

import errno
import hmac
import json
import os
import socket
from typing import Any

import uvicorn
from fastapi import FastAPI, HTTPException, Request, Response
from pydantic import BaseModel, Field, ValidationError
from starlette.requests import ClientDisconnect

from abbel_cli.retrieval.base import MAX_BODY_BYTES, MAX_HITS, MAX_QUERIES, MAX_TOPK, ServerSettings
from abbel_cli.retrieval.indexes import find_or_build
from abbel_cli.retrieval.searcher import Searcher
from abbel_cli.util.errors import ServiceError, UserError
from abbel_cli.util.progress import Progress
from abbel_cli.util.urls import is_loopback, read_key


class Query(BaseModel):
    queries: list[str] = Field(max_length=MAX_QUERIES, fail_fast=True)
    topk: int | None = Field(None, ge=0, le=MAX_TOPK)
    return_scores: bool = False


def make_app(searcher: Searcher, settings: ServerSettings, about: dict[str, Any]) -> FastAPI:
    token = read_key(settings.key_env)

    def admit(request: Request) -> None:
        if token:
            if not hmac.compare_digest(request.headers.get("authorization", "").encode(), f"Bearer {token}".encode()):
                raise HTTPException(401, "Send the retriever's token as `Authorization: Bearer TOKEN`.")
        # A web page can point its own name at the loopback address, but cannot change the name that it asks for.
        elif not settings.trusted_network and not is_loopback(request.url.hostname or ""):
            raise HTTPException(403, "This retriever answers only to localhost; start it with --key-env.")

    async def retrieve(request: Request) -> Response:
        admit(request)
        query = await _read(request)
        topk = query.topk or settings.topk
        if len(query.queries) * topk > MAX_HITS:
            raise HTTPException(422, f"Queries times topk may be at most {MAX_HITS}; split the request.")
        try:
            found = await searcher.search(query.queries, topk)
        except ServiceError as error:
            raise HTTPException(503, str(error)) from None
        result = [
            [{"document": hit.passage, "score": hit.score} if query.return_scores else hit.passage for hit in hits]
            for hits in found
        ]
        return _json({"result": result})

    async def health(request: Request) -> Response:
        admit(request)
        return _json({**about, **searcher.counts, "pid": os.getpid()})

    app = FastAPI(openapi_url=None)
    app.add_route("/retrieve", retrieve, ["POST"])
    app.add_route("/health", health, ["GET"])
    return app


async def _read(request: Request) -> Query:
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise HTTPException(413, f"A request may be at most {MAX_BODY_BYTES} bytes; split it.")
        return Query.model_validate_json(body)
    except ClientDisconnect:
        raise HTTPException(400, "The request was cut short.") from None
    except ValidationError as error:
        raise HTTPException(422, error.errors(include_url=False, include_context=False, include_input=False)) from None


def _json(value: Any) -> Response:
    return Response(json.dumps(value), media_type="application/json")


def listen(settings: ServerSettings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UserError(f"Port {settings.port} is in use; stop what is on it, or pass another --port.") from None
        raise UserError(
            f"Cannot listen on {settings.host}:{settings.port} ({error}); change --host or --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio sets it only on its own listeners.
    return listener


def load_app(settings: ServerSettings, progress: Progress) -> FastAPI:
    read_key(settings.key_env)
    stored = find_or_build(settings, progress)
    index = stored.load(progress)
    index.search(["ready"], 1)
    about = {"method": index.method, "passages": index.size, "index": str(stored.path)}
    about |= {"corpus": str(stored.corpus.path)} if stored.corpus else {}
    about |= {"encoder": stored.encoder_name} if stored.kind == "dense" else {}
    return make_app(Searcher(index), settings, about)


def serve(app: FastAPI, listener: socket.socket) -> None:
    """Serves until a signal. Idle connections outlast those of clients, so that none is closed as it is reused."""
    config = uvicorn.Config(
        app,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        ws="none",
        timeout_keep_alive=75,
        timeout_graceful_shutdown=5,
    )
    uvicorn.Server(config).run([listener])
