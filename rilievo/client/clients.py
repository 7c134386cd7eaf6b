"""The synchronous and asynchronous clients. They share the route classes' methods, and differ only in I/O."""

import asyncio
import time
import weakref
from collections.abc import AsyncIterator, Generator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, ExitStack, aclosing, closing
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Self, Unpack

import httpx

from rilievo.client import keywords
from rilievo.client.exchange import Outcome, build_client_arguments, build_request, retry_steps
from rilievo.client.faces import FaceRoutes
from rilievo.client.galleries import GalleryRoutes
from rilievo.client.measurements import MeasurementRoutes
from rilievo.client.server import ServerRoutes
from rilievo.client.steps import ApiRequest, AsyncExecutor, Result, Step, Steps, SyncExecutor
from rilievo.errors import InvalidRequestError, translate_file_errors
from rilievo.io.directories import write_atomically

if TYPE_CHECKING:
    from rilievo.client.streams import AsyncStream, Stream

_CHUNK_BYTES = 1 << 20


class Client(FaceRoutes, MeasurementRoutes, GalleryRoutes, ServerRoutes, SyncExecutor):
    """A thread-safe client for a Rilievo server. Every failure raises a `RilievoError`.

    Args:
        url: The server's base URL. Default: RILIEVO_URL, else http://127.0.0.1:8000.
        key: The API key. Default: RILIEVO_API_KEY, else, for a loopback `url` only, the key in the data directory.
        timeout_s: The timeout of each network read or write, in seconds.
        retries: The maximum number of retries of a request, where retrying is safe.
        transport: An httpx transport to use instead of the network.
    """

    def __init__(
        self,
        url: str | None = None,
        key: str | None = None,
        *,
        timeout_s: float = 600,
        retries: int = 3,
        transport: httpx.BaseTransport | None = None,
    ) -> None:
        self._http = httpx.Client(**build_client_arguments(url, key, timeout_s), transport=transport)
        self._max_retries, self._transport = retries, transport
        if transport is None:  # `Client().mesh(...)` should leave no connection open
            weakref.finalize(self, self._http.close)

    def stream(self, **options: Unpack[keywords.Stream]) -> AbstractContextManager["Stream"]:
        """Open a live tracking session, for use in a `with` block."""
        from rilievo.client.streams import open_stream

        _require_network(self._transport)
        return open_stream(self._http, options)

    def close(self) -> None:
        """Close the connection pool."""
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run_steps(self, steps: Steps[Result]) -> Result:
        attempts, outcome = retry_steps(steps, self._max_retries), None
        with translate_file_errors():
            while isinstance(step := _get_next_step(attempts, outcome), Step):
                if isinstance(step, ApiRequest):
                    outcome = self._send_request(step)
                else:
                    time.sleep(step.seconds)
        return step[0]

    def _send_request(self, request: ApiRequest) -> Outcome:
        try:
            with ExitStack() as stack:
                body = stack.enter_context(request.body.open("rb")) if isinstance(request.body, Path) else request.body
                http_request = build_request(self._http, request, body)
                response = stack.enter_context(closing(self._http.send(http_request, stream=True)))
                if request.output_path and response.is_success:
                    stack.enter_context(write_atomically(request.output_path)).writelines(response.iter_bytes())
                else:
                    response.read()
                return response
        except httpx.RequestError as error:
            return error


class AsyncClient(FaceRoutes, MeasurementRoutes, GalleryRoutes, ServerRoutes, AsyncExecutor):
    """`Client` for asyncio, with the same arguments and awaitable methods. File and array work runs in threads."""

    def __init__(
        self,
        url: str | None = None,
        key: str | None = None,
        *,
        timeout_s: float = 600,
        retries: int = 3,
        transport: httpx.AsyncBaseTransport | None = None,
    ) -> None:
        self._http = httpx.AsyncClient(**build_client_arguments(url, key, timeout_s), transport=transport)
        self._max_retries, self._transport = retries, transport

    def stream(self, **options: Unpack[keywords.Stream]) -> AbstractAsyncContextManager["AsyncStream"]:
        """Open a live tracking session, for use in an `async with` block."""
        from rilievo.client.streams import open_async_stream

        _require_network(self._transport)
        return open_async_stream(self._http, options)

    async def aclose(self) -> None:
        """Close the connection pool."""
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _run_steps(self, steps: Steps[Result]) -> Result:
        attempts, outcome = retry_steps(steps, self._max_retries), None
        with translate_file_errors():
            while isinstance(step := await asyncio.to_thread(_get_next_step, attempts, outcome), Step):
                outcome = await (
                    self._send_request(step) if isinstance(step, ApiRequest) else asyncio.sleep(step.seconds)
                )
        return step[0]

    async def _send_request(self, request: ApiRequest) -> Outcome:
        try:
            with ExitStack() as stack:
                body = request.body
                content = _iter_chunks(stack.enter_context(body.open("rb"))) if isinstance(body, Path) else body
                http_request = build_request(self._http, request, content)
                async with aclosing(await self._http.send(http_request, stream=True)) as response:
                    if request.output_path and response.is_success:
                        file = stack.enter_context(write_atomically(request.output_path))
                        async for chunk in response.aiter_bytes(_CHUNK_BYTES):
                            await asyncio.to_thread(file.write, chunk)
                    else:
                        await response.aread()
                    return response
        except httpx.RequestError as error:
            return error


def _require_network(transport: object) -> None:
    if transport is not None:
        raise InvalidRequestError(
            "`stream` needs a WebSocket, which `Local` and a `transport` lack. Use `rilievo serve`."
        )


def _get_next_step(attempts: Generator[Step, Any, Result], outcome: Outcome) -> Step | tuple[Result]:
    """Return the next step, or the result in a tuple, since `StopIteration` cannot pass through a future."""
    try:
        return attempts.send(outcome)
    except StopIteration as stop:
        return (stop.value,)


async def _iter_chunks(file: IO[bytes]) -> AsyncIterator[bytes]:
    while chunk := await asyncio.to_thread(file.read, _CHUNK_BYTES):
        yield chunk
