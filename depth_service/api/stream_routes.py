"""The routes behind the gateway's `WS /v1/streams`. A stream stays on one replica, and ends with it."""

import asyncio
from dataclasses import dataclass
from typing import Annotated

from fastapi import Query, Request, Response

from depth_service.api.records import build_pose_record
from depth_service.api.requests import get_engine, get_pack_sha256, get_workers
from depth_service.export.expressions import describe_expression
from depth_service.pipelines.live import LivePipeline
from rilievo.errors import NotFoundError, OverloadedError
from rilievo.schemas.streams import FRAME_HEADER, IDLE_TIMEOUT_S, MAX_MESSAGE_BYTES, StreamFrame, StreamOptions
from rilievo.server.cores import has_spare_core
from rilievo.server.headers import get_header
from rilievo.server.requester import current_requester
from rilievo.server.routing import create_router
from rilievo.server.uploads import read_body

router = create_router("/streams")

_MAX_KEY_STREAMS_PER_THREAD, _MAX_STREAMS_PER_THREAD = 16, 24  # so that one key cannot lock out the others
# The gateway deletes a stream. It expires only if the gateway has stopped.
_EXPIRY_S = 2 * IDLE_TIMEOUT_S


@dataclass
class _Stream:
    pipeline: LivePipeline
    key_id: str
    expiry: asyncio.TimerHandle


class StreamRegistry:
    """The open streams of this replica, by id. Only the event loop uses it."""

    def __init__(self, thread_count: int) -> None:
        self._max_count = _MAX_STREAMS_PER_THREAD * thread_count
        self._max_key_count = _MAX_KEY_STREAMS_PER_THREAD * thread_count
        self._streams: dict[str, _Stream] = {}

    @property
    def stream_count(self) -> int:
        """The number of open streams."""
        return len(self._streams)

    def add_stream(self, stream_id: str, pipeline: LivePipeline, key_id: str) -> None:
        """Register a stream of the API key `key_id`, or raise `OverloadedError`."""
        self.remove_stream(stream_id)
        if sum(stream.key_id == key_id for stream in self._streams.values()) >= self._max_key_count:
            raise OverloadedError(f"This key has the maximum of {self._max_key_count} open streams.", retry_after_s=5)
        if len(self._streams) >= self._max_count:
            raise OverloadedError(
                f"The maximum of {self._max_count} streams is open. Try again later.", retry_after_s=5
            )
        self._streams[stream_id] = _Stream(pipeline, key_id, self._schedule_expiry(stream_id))

    def renew_stream(self, stream_id: str) -> LivePipeline:
        """Postpone the expiry of a stream and return its pipeline, or raise `NotFoundError`."""
        if not (stream := self._streams.get(stream_id)):
            raise NotFoundError("The depth service no longer has this stream. Connect again.")
        stream.expiry.cancel()
        stream.expiry = self._schedule_expiry(stream_id)
        return stream.pipeline

    def remove_stream(self, stream_id: str) -> None:
        """Release a stream, if it exists."""
        if stream := self._streams.pop(stream_id, None):
            stream.expiry.cancel()

    def _schedule_expiry(self, stream_id: str) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(_EXPIRY_S, self.remove_stream, stream_id)


@router.put("/{stream_id}", status_code=204)
async def open_stream(request: Request, stream_id: str, options: Annotated[StreamOptions, Query()]) -> None:
    """Create the tracking state of a stream."""
    engine, sha256 = get_engine(request), get_pack_sha256(request)
    pipeline = await get_workers(request).run(lambda: LivePipeline(engine.get_pipeline(sha256), options))
    _get_registry(request).add_stream(stream_id, pipeline, current_requester.get().key_id)


@router.post("/{stream_id}")
async def fit_stream_image(request: Request, stream_id: str) -> Response:
    """Fit the image in the body, and return the `StreamFrame`. The gateway sends one image of a stream at a time."""
    registry = _get_registry(request)
    pipeline, index = registry.renew_stream(stream_id), int(get_header(request.scope, FRAME_HEADER) or 0)
    data = await read_body(request, MAX_MESSAGE_BYTES)
    reply = await get_workers(request).run(fit_image, pipeline, data, index, is_only_stream=registry.stream_count == 1)
    return Response(reply, media_type="application/json")


@router.delete("/{stream_id}", status_code=204)
async def close_stream(request: Request, stream_id: str) -> None:
    """Release the tracking state of a stream."""
    _get_registry(request).remove_stream(stream_id)


def fit_image(pipeline: LivePipeline, data: bytes, frame_index: int, *, is_only_stream: bool = True) -> str:
    """Fit the next image of a stream, and return the encoded `StreamFrame`."""
    if not is_only_stream:  # a second thread spins between layers, which takes a core from the other streams
        has_spare_core.set(False)
    if not (fit := pipeline.fit_image(data)):
        return StreamFrame(frame=frame_index).encode()
    fields, pose = describe_expression(fit.expression), build_pose_record(fit.view.pose)
    return StreamFrame(
        frame=frame_index, found=True, blendshapes=fields["blendshapes"], pose=pose, gaze=fields["gaze"]
    ).encode()


def _get_registry(request: Request) -> StreamRegistry:
    registry: StreamRegistry = request.app.state.streams
    return registry
