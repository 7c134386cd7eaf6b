"""`WS /v1/streams`: live tracking. Each binary message is an image, and each reply is a `StreamFrame`."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from dataclasses import dataclass, field

from fastapi import APIRouter, WebSocket, WebSocketDisconnect, status
from pydantic import ValidationError
from sqlalchemy.exc import OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError
from starlette.websockets import WebSocketState

from gateway.api.guard import GatewayState
from gateway.auth.access import require_scope
from gateway.upstream.streams import StreamSession, open_stream_session
from rilievo import errors
from rilievo.errors import RilievoError
from rilievo.schemas.keys import KeyRecord
from rilievo.schemas.streams import IDLE_TIMEOUT_S, KeyMessage, StreamFrame, StreamOptions
from rilievo.server.problems import build_problem, build_problem_response, format_validation_errors
from rilievo.server.requester import Requester, current_requester

router = APIRouter()

KEY_TIMEOUT_S = 5
# Each connection buffers a few messages. The depth replicas limit the number of authenticated ones.
MAX_UNAUTHENTICATED_CONNECTIONS = 64
# These concern one image, so the stream continues.
_FRAME_ERRORS = (errors.UnsupportedMediaError, errors.TooLargeError, errors.RateLimitedError, errors.OverloadedError)
_KEY_REMEDY = 'Send the API key in a header, `Authorization: Bearer KEY`, or as the first message, {"key": "KEY"}.'
_log = logging.getLogger(__name__)
_unauthenticated: set[int] = set()


@dataclass
class _Mailbox:
    """Holds only the newest image that has not been fitted, with its index."""

    images: asyncio.Queue[tuple[int, bytes]] = field(default_factory=lambda: asyncio.Queue(1))
    received_count: int = 0

    def put_image(self, data: bytes) -> None:
        if self.images.full():
            self.images.get_nowait()
        self.images.put_nowait((self.received_count, data))
        self.received_count += 1


@router.websocket("/v1/streams")
async def track_stream(websocket: WebSocket) -> None:
    """Track one face through the client's images. An error that ends the stream is sent as a problem document."""
    state: GatewayState = websocket.app.state.gateway
    start, mailbox, key_id, code = time.perf_counter(), _Mailbox(), None, None
    try:
        async with AsyncExitStack() as stack:
            authorization = websocket.headers.get("authorization") or await _receive_authorization(websocket)
            key_id = (await _admit_request(state, authorization)).id
            current_requester.set(Requester(key_id, "live"))
            options = _parse_options(websocket)
            pack = await state.resources.packs.resolve(options.model)
            session = await stack.enter_async_context(open_stream_session(state.resources.depth, options, pack))
            if websocket.application_state is WebSocketState.CONNECTING:
                await websocket.accept()
            await _run_stream(websocket, session, authorization, mailbox)
    except WebSocketDisconnect:
        pass
    except Exception as error:
        code = await _close_with_error(websocket, error)
    fields = {"service": "gateway", "route": "/v1/streams", "key_id": key_id, "frames": mailbox.received_count}
    _log.info("stream", extra={"fields": fields | {"code": code, "ms": round(1000 * (time.perf_counter() - start))}})


@router.websocket("/{path:path}")
async def reject_unknown_path(websocket: WebSocket) -> None:
    """Answer any other WebSocket handshake with a problem document."""
    await _close_with_error(websocket, errors.NotFoundError("The only WebSocket route is /v1/streams."))


async def _receive_authorization(websocket: WebSocket) -> str:
    """Accept the connection, and return the key in its first message as the value of an `Authorization` header."""
    with _count_unauthenticated(websocket):
        await websocket.accept()
        try:
            async with asyncio.timeout(KEY_TIMEOUT_S):
                message = await _receive_message(websocket)
            return f"Bearer {KeyMessage.model_validate_json(message[:4096] if isinstance(message, str) else '').key}"
        except (TimeoutError, ValidationError):
            raise errors.UnauthorizedError(_KEY_REMEDY) from None


@contextmanager
def _count_unauthenticated(websocket: WebSocket) -> Iterator[None]:
    if len(_unauthenticated) >= MAX_UNAUTHENTICATED_CONNECTIONS:
        raise errors.OverloadedError(
            "Too many connections have not sent a key yet. Retry.", retry_after_s=KEY_TIMEOUT_S
        )
    _unauthenticated.add(id(websocket))
    try:
        yield
    finally:
        _unauthenticated.discard(id(websocket))


async def _admit_request(state: GatewayState, authorization: str) -> KeyRecord:
    """Check the key and count one request. It runs for every image, so that a revoked key loses its open streams."""
    key = await state.access.authenticate(authorization)
    state.access.count_request(key)
    require_scope(key, ["faces"])
    return key


def _parse_options(websocket: WebSocket) -> StreamOptions:
    query = websocket.query_params
    if len(query) < len(query.multi_items()):
        raise errors.InvalidRequestError("The query string repeats a parameter. Pass each parameter once.")
    try:
        return StreamOptions.model_validate(dict(query))
    except ValidationError as error:
        details = [{**detail, "loc": ("query", *detail["loc"])} for detail in error.errors()]
        raise errors.InvalidRequestError(format_validation_errors(details)) from None


async def _run_stream(websocket: WebSocket, session: StreamSession, authorization: str, mailbox: _Mailbox) -> None:
    """Receive and fit concurrently, so that images are skipped rather than queued. It ends only with an exception."""
    try:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(_receive_images(websocket, mailbox))
            tasks.create_task(_fit_images(websocket, session, authorization, mailbox))
    except ExceptionGroup as group:
        raise group.exceptions[0] from None


async def _receive_images(websocket: WebSocket, mailbox: _Mailbox) -> None:
    while isinstance(message := await _receive_message(websocket), bytes):
        mailbox.put_image(message)
    raise errors.InvalidRequestError("Only the key may be a text message. Send each image as a binary message.")


async def _fit_images(websocket: WebSocket, session: StreamSession, authorization: str, mailbox: _Mailbox) -> None:
    while True:
        try:
            async with asyncio.timeout(IDLE_TIMEOUT_S):
                index, data = await mailbox.images.get()
        except TimeoutError:
            raise errors.InvalidRequestError(f"No image arrived for {IDLE_TIMEOUT_S} s. Connect again.") from None
        try:
            await _admit_request(websocket.app.state.gateway, authorization)
            reply = await session.fit_image(data, index)
        except _FRAME_ERRORS as error:
            reply = StreamFrame(frame=index, error=build_problem(error)).encode()
        try:
            async with asyncio.timeout(IDLE_TIMEOUT_S):
                await websocket.send_text(reply)
        except TimeoutError:  # the client does not read
            raise WebSocketDisconnect(status.WS_1008_POLICY_VIOLATION) from None


async def _receive_message(websocket: WebSocket) -> bytes | str:
    message = await websocket.receive()
    if message["type"] == "websocket.disconnect":
        raise WebSocketDisconnect(message["code"])
    content: bytes | str = message["text"] if message.get("bytes") is None else message["bytes"]
    return content


async def _close_with_error(websocket: WebSocket, cause: Exception) -> str:
    """Send the problem as the handshake's response, or else as the last message. Return its code."""
    if isinstance(cause, RilievoError):
        error = cause
    elif isinstance(cause, OperationalError | PoolTimeoutError):
        error = errors.UnavailableError("The database is down. Try again shortly.", retry_after_s=5)
    else:
        _log.error("unexpected failure", exc_info=cause)
        error = RilievoError("Internal server error. The server's log has the details.")
    with suppress(WebSocketDisconnect, OSError, RuntimeError):  # the client has left; a timeout is an OSError
        async with asyncio.timeout(KEY_TIMEOUT_S):
            if websocket.application_state is WebSocketState.CONNECTING:
                await websocket.send_denial_response(build_problem_response(error))
            else:
                await websocket.send_text(build_problem(error).model_dump_json())
                await websocket.close(_choose_close_code(error), error.code)
    return error.code


def _choose_close_code(error: RilievoError) -> int:
    if isinstance(error, errors.UnavailableError | errors.RateLimitedError):
        return status.WS_1013_TRY_AGAIN_LATER
    is_client_error = error.status < status.HTTP_500_INTERNAL_SERVER_ERROR
    return status.WS_1008_POLICY_VIOLATION if is_client_error else status.WS_1011_INTERNAL_ERROR
