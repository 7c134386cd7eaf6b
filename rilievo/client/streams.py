"""The client's side of `WS /v1/streams`. It imports `websockets`, so the clients import it only on first use."""

import asyncio
import json
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from typing import Any

import httpx
from websockets.asyncio import client as async_websockets
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.sync import client as sync_websockets

from rilievo.client.exchange import parse_error
from rilievo.client.inputs import Photo, build_photo_parts
from rilievo.errors import InvalidRequestError, RilievoError, TooLargeError, UnavailableError, translate_file_errors
from rilievo.schemas.base import Problem
from rilievo.schemas.streams import MAX_MESSAGE_BYTES, StreamFrame


class Stream:
    """A live tracking session. One thread may send while another receives."""

    def __init__(self, connection: sync_websockets.ClientConnection, timeout_s: float | None) -> None:
        self._connection, self._timeout_s, self._sent_count = connection, timeout_s, 0

    def send(self, image: Photo) -> int:
        """Send an image without waiting, and return its index. The server skips it if a newer one arrives first."""
        data = _encode_image(image)
        with _translate_errors():
            try:
                self._connection.send(data)
            except ConnectionClosed:
                while True:  # until the message that states the cause, or the end, raises
                    self.receive()
        self._sent_count += 1
        return self._sent_count - 1

    def receive(self) -> StreamFrame:
        """Wait for the next reply. Its `error` is set if that image could not be processed."""
        with _translate_errors():
            return _parse_reply(self._connection.recv(self._timeout_s))

    def track(self, image: Photo) -> StreamFrame:
        """Send an image and return its reply, or raise its error. Replies to earlier images are discarded."""
        index = self.send(image)
        while (reply := self.receive()).frame < index:
            pass
        return _require_success(reply)


class AsyncStream:
    """`Stream` for asyncio. One task may send while another receives."""

    def __init__(self, connection: async_websockets.ClientConnection, timeout_s: float | None) -> None:
        self._connection, self._timeout_s, self._sent_count = connection, timeout_s, 0

    async def send(self, image: Photo) -> int:
        """Like `Stream.send`."""
        data = _encode_image(image) if isinstance(image, bytes) else await asyncio.to_thread(_encode_image, image)
        with _translate_errors():
            try:
                await self._connection.send(data)
            except ConnectionClosed:
                while True:
                    await self.receive()
        self._sent_count += 1
        return self._sent_count - 1

    async def receive(self) -> StreamFrame:
        """Like `Stream.receive`."""
        with _translate_errors():
            return _parse_reply(await asyncio.wait_for(self._connection.recv(), self._timeout_s))

    async def track(self, image: Photo) -> StreamFrame:
        """Like `Stream.track`."""
        index = await self.send(image)
        while (reply := await self.receive()).frame < index:
            pass
        return _require_success(reply)


@contextmanager
def open_stream(http: httpx.Client, options: Mapping[str, Any]) -> Iterator[Stream]:
    """Connect to the server of `http`, with its key and its timeouts."""
    with ExitStack() as stack:
        with _translate_errors():
            connection = stack.enter_context(sync_websockets.connect(**_build_arguments(http, options)))
        yield Stream(connection, http.timeout.read)


@asynccontextmanager
async def open_async_stream(http: httpx.AsyncClient, options: Mapping[str, Any]) -> AsyncIterator[AsyncStream]:
    """Like `open_stream`."""
    async with AsyncExitStack() as stack:
        with _translate_errors():
            connection = await stack.enter_async_context(async_websockets.connect(**_build_arguments(http, options)))
        yield AsyncStream(connection, http.timeout.read)


def _build_arguments(http: httpx.Client | httpx.AsyncClient, options: Mapping[str, Any]) -> dict[str, Any]:
    query = {name: value for name, value in options.items() if value is not None}
    url = http.build_request("GET", "/v1/streams", params=query).url
    return {
        "uri": str(url.copy_with(scheme=url.scheme.replace("http", "ws"))),
        "additional_headers": {"authorization": http.headers["authorization"]},
        "user_agent_header": http.headers["user-agent"],
        "open_timeout": http.timeout.connect,
        "proxy": http.trust_env or None,
        "compression": None,  # the images are already compressed
    }


def _encode_image(image: Photo) -> bytes:
    with translate_file_errors():
        parts = build_photo_parts(image)
    if len(parts) != 1:
        raise InvalidRequestError(f"`image` has {len(parts)} images. Send one at a time.")
    if len(data := parts[0][1][1]) > MAX_MESSAGE_BYTES:
        raise TooLargeError(f"The image has {len(data):,} bytes; the maximum is {MAX_MESSAGE_BYTES:,}. Resize it.")
    return data


def _parse_reply(message: str | bytes) -> StreamFrame:
    try:
        if "frame" in (document := json.loads(message)):
            return StreamFrame.model_validate(document)
        problem = Problem.model_validate(document)
    except (TypeError, ValueError):
        raise RilievoError("The message is not from Rilievo. Check the URL, and the server's version.") from None
    raise problem.to_exception()


def _require_success(reply: StreamFrame) -> StreamFrame:
    if reply.error:
        raise reply.error.to_exception()
    return reply


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except InvalidStatus as error:
        response = error.response
        headers = {"retry-after": ",".join(response.headers.get_all("retry-after"))}
        raise parse_error(httpx.Response(response.status_code, headers=headers, content=bytes(response.body))) from None
    except TimeoutError as error:
        raise UnavailableError(
            "The stream timed out. Send an image before `receive`, or increase `timeout_s`."
        ) from error
    except (OSError, WebSocketException) as error:
        raise UnavailableError(
            f"The stream's connection failed ({error}). Check the URL, and connect again."
        ) from error
