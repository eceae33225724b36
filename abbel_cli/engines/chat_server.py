"""The server's side of OpenAI's chat protocol: checked requests in; completions, streams and errors out."""

import hmac
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NotRequired
from uuid import uuid4

from aiohttp import web
from pydantic import BaseModel, ConfigDict, Field, ValidationError, with_config
from pydantic_core import to_json
from typing_extensions import TypedDict

from abbel_cli.core.history import History
from abbel_cli.core.records import Reply
from abbel_cli.core.replies import THINK
from abbel_cli.engines.clients import allow_sockets
from abbel_cli.util.errors import PromptTooLong, UserError
from abbel_cli.util.secrets import mask
from abbel_cli.util.urls import is_loopback

MAX_REQUEST_BYTES = 16 * 2**20
MAX_MESSAGES = 50_000


class ApiError(Exception):
    """Is sent to the client in OpenAI's error shape."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    def response(self) -> web.Response:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        error = {"message": mask(str(self)), "type": kind, "param": self.param, "code": self.code}
        return _json({"error": error}, self.status)


class _TextPart(TypedDict):
    type: Literal["text"]
    text: str


class _Called(TypedDict):
    name: str
    arguments: str


class _ToolCall(TypedDict):
    id: str
    function: _Called


class _Message(TypedDict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: NotRequired[str | list[_TextPart] | None]
    reasoning_content: NotRequired[str | None]
    reasoning: NotRequired[str | None]
    tool_calls: NotRequired[list[_ToolCall] | None]
    tool_call_id: NotRequired[str]


@with_config(ConfigDict(extra="allow"))
class _Function(TypedDict):
    name: str
    description: NotRequired[str | None]
    parameters: NotRequired[dict[str, Any]]


class _Tool(TypedDict):
    type: Literal["function"]
    function: _Function


class ChatRequest(BaseModel):
    """Fields that are not named here are kept in `model_extra`."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    model: str = ""
    messages: list[_Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: Annotated[list[_Tool], Field(fail_fast=True)] | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    seed: int | None = None
    stop: str | Annotated[list[str], Field(max_length=16)] | None = None
    n: Literal[1] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None

    @property
    def stop_texts(self) -> tuple[str, ...]:
        return tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or ()))


Answer = Callable[[ChatRequest, History], Awaitable[tuple[Reply, Mapping[str, Any]]]]
"""Returns the reply to a request, and any further fields of the response."""


@dataclass
class ChatServer:
    answer: Answer
    model: str
    key: str = field(default="", repr=False)
    """Without one, only requests to a loopback name are answered."""
    path: str = "/v1"
    pages: Mapping[str, Callable[[], Any]] = field(default_factory=dict)
    """Further JSON pages, by their path under `path`."""

    @asynccontextmanager
    async def listening(self, host: str = "127.0.0.1", port: int = 0) -> AsyncIterator[str]:
        """Yields the base URL. A request whose client leaves is cancelled."""
        allow_sockets()
        server = web.Server(self._handle, handler_cancellation=True, access_log=None)
        runner = web.ServerRunner(server, shutdown_timeout=0.1)
        await runner.setup()
        try:
            try:
                await web.TCPSite(runner, host, port, backlog=2048).start()
            except OSError as error:
                raise UserError(
                    f"Cannot listen on {host}:{port} ({error.strerror}); change --host or --port."
                ) from None
            yield f"http://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}{self.path}"
        finally:
            await runner.cleanup()

    async def _handle(self, request: web.BaseRequest) -> web.Response:
        try:
            self._admit(request)
            page = request.path.removeprefix(self.path) if request.path.startswith(self.path) else ""
            if (request.method, page) == ("POST", "/chat/completions"):
                return await self._complete(request)
            if request.method == "GET" and (show := {"/models": self._models, **self.pages}.get(page)):
                return _json(show())
            raise ApiError(404, "There is nothing here; this server speaks the Chat Completions protocol only.")
        except ApiError as error:
            return error.response()
        except PromptTooLong:
            message = "The prompt exceeds the model's maximum context length; shorten the messages."
            return ApiError(400, message, "context_length_exceeded", "messages").response()

    def _admit(self, request: web.BaseRequest) -> None:
        if self.key:
            sent = request.headers.get("Authorization", "").encode(errors="replace")
            if not hmac.compare_digest(sent, f"Bearer {self.key}".encode()):
                raise ApiError(401, "Send this server's key as `Authorization: Bearer KEY`.", "invalid_api_key")
        # A web page can reach the loopback address, but cannot hide its origin or the name that it asks for.
        elif "Origin" in request.headers or not is_loopback(
            request.host.rpartition(":")[0].strip("[]") or request.host
        ):
            raise ApiError(403, "This server answers only to programs on its machine; start it with --key-env.")

    def _models(self) -> dict[str, Any]:
        return {"object": "list", "data": [{"id": self.model, "object": "model", "created": 0, "owned_by": "abbel"}]}

    async def _complete(self, request: web.BaseRequest) -> web.Response:
        try:
            asked = ChatRequest.model_validate_json(await _body(request))
            history = History.read(asked.messages, asked.tools or ())  # type: ignore[arg-type]
        except ValidationError as error:
            problem = max(error.errors(include_input=False), key=lambda problem: len(problem["loc"]))
            where = ".".join(str(part) for part in problem["loc"] if "[" not in str(part))
            raise ApiError(400, f"Invalid {where or 'request'}: {problem['msg']}.", param=where or None) from None
        except ValueError as error:
            raise ApiError(400, f"Invalid messages: {error}.", param="messages") from None
        reply, more = await self.answer(asked, history)
        head = {"id": f"chatcmpl-{uuid4().hex}", "created": int(time.time()), "model": self.model}
        finish = "length" if reply.cut_off else "tool_calls" if reply.tool_calls else "stop"
        usage = {"prompt_tokens": reply.prompt_tokens, "completion_tokens": reply.reply_tokens}
        tail = {"usage": {**usage, "total_tokens": sum(usage.values())}, **more}
        if not asked.stream:
            choice = {"index": 0, "message": _message(reply), "finish_reason": finish}
            return _json({**head, "object": "chat.completion", "choices": [choice], **tail})
        delta = _message(reply)
        if reply.tool_calls:
            delta["tool_calls"] = [{"index": n, **call} for n, call in enumerate(delta["tool_calls"])]
        chunks: list[dict[str, Any]] = [
            {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
            {"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]},
            *([{"choices": [], **tail}] if (asked.stream_options or {}).get("include_usage") else []),
        ]
        events = [*(to_json({**head, "object": "chat.completion.chunk", **chunk}) for chunk in chunks), b"[DONE]"]
        return web.Response(
            body=b"".join(b"data: %b\n\n" % event for event in events), content_type="text/event-stream"
        )


async def _body(request: web.BaseRequest) -> bytearray:
    body, too_large = bytearray(), f"A request may be at most {MAX_REQUEST_BYTES // 2**20} MiB; shorten the history."
    if (request.content_length or 0) > MAX_REQUEST_BYTES:
        raise ApiError(413, too_large, "request_too_large")
    if request.headers.get("Expect", "").lower() == "100-continue":
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    async for chunk in request.content.iter_any():
        body += chunk
        if len(body) > MAX_REQUEST_BYTES:
            raise ApiError(413, too_large, "request_too_large")
    return body


def _message(reply: Reply) -> dict[str, Any]:
    """Returns a reply with its thought in a field of its own, so that no agent acts on it."""
    message: dict[str, Any] = {"role": "assistant", "content": reply.answer or (None if reply.tool_calls else "")}
    if reply.reply != reply.answer:
        thought = reply.reply.removesuffix(reply.answer).strip()
        message["reasoning_content"] = thought.removeprefix(THINK.open).removesuffix(THINK.close)
    return {**message, "tool_calls": [call.in_message() for call in reply.tool_calls]} if reply.tool_calls else message


def _json(value: Any, status: int = 200) -> web.Response:
    return web.Response(body=to_json(value), status=status, content_type="application/json")
