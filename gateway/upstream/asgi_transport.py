"""Requests to a service in this process."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from urllib.parse import unquote

import httpx
from starlette.types import ASGIApp, Message

from gateway.upstream.messages import UpstreamRequest, UpstreamResponse, decode_headers
from rilievo.server.service import EMBEDDED

_ASGI_VERSIONS = {"version": "3.0", "spec_version": "2.4"}


class EmbeddedTransport:
    """Calls an ASGI app. Unlike `httpx.ASGITransport`, it can stream a response, and it builds no httpx objects."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def send_request(self, request: UpstreamRequest) -> UpstreamResponse:
        """Return the app's response. If it is streamed, the app runs in its own task, with backpressure."""
        scope = {
            "type": "http",
            "asgi": _ASGI_VERSIONS,
            "method": request.method,
            "path": unquote(request.path),
            "query_string": request.query.encode(),
            "headers": request.encode_headers(),
            EMBEDDED: True,
        }
        body, chunk_index, is_exhausted = request.body, 0, False

        async def receive() -> Message:
            nonlocal chunk_index, is_exhausted
            if is_exhausted:
                await asyncio.Future()  # a client disconnect cancels the task, so there is no event to report
            chunk, is_exhausted = (body, True) if isinstance(body, bytes) else await body.read_chunk(chunk_index)
            chunk_index += 1
            return {"type": "http.request", "body": chunk, "more_body": not is_exhausted}

        if request.stream_response:
            stream = _ResponseStream(lambda send: self._app(scope, receive, send))
            start_message = await stream.read_message()
            return UpstreamResponse(start_message["status"], decode_headers(start_message["headers"]), stream=stream)
        start_message, chunks = {}, []

        async def collect_message(message: Message) -> None:
            if message["type"] == "http.response.start":
                start_message.update(message)
            else:
                chunks.append(message["body"])

        await self._app(scope, receive, collect_message)
        return UpstreamResponse(start_message["status"], decode_headers(start_message["headers"]), b"".join(chunks))


class _ResponseStream(httpx.AsyncByteStream):
    def __init__(self, call_app: Callable[[Callable[[Message], Awaitable[None]]], Awaitable[None]]) -> None:
        self._messages: asyncio.Queue[Message | Exception] = asyncio.Queue(1)

        async def run_app() -> None:
            try:
                await call_app(self._messages.put)
            except Exception as error:
                await self._messages.put(error)

        self._task = asyncio.create_task(run_app())

    async def read_message(self) -> Message:
        try:
            message = await self._messages.get()
        except asyncio.CancelledError:
            self._task.cancel()
            raise
        if isinstance(message, Exception):
            raise message
        return message

    async def __aiter__(self) -> AsyncIterator[bytes]:
        more_body = True
        while more_body:
            message = await self.read_message()
            more_body = message.get("more_body", False)
            yield message["body"]

    async def aclose(self) -> None:
        self._task.cancel()
