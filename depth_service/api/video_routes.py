"""The routes that fit a video: one for a request, and one that streams progress to a job."""

from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import Query, Request, Response
from fastapi.responses import StreamingResponse

from depth_service.api.requests import build_file_response, get_engine, get_pack_sha256, get_workers, read_field_uploads
from depth_service.export.headers import attach_warnings
from depth_service.pipelines.video import VideoPipeline
from depth_service.quality.messages import format_warnings
from rilievo.errors import RilievoError
from rilievo.io.files import File
from rilievo.schemas import sequences
from rilievo.schemas.base import Problem
from rilievo.schemas.sequences import SequenceOptions, TrackingEvent
from rilievo.server.requester import mark_long_request
from rilievo.server.routing import create_router

router = create_router()

_MAX_UPLOAD_BYTES = 512 << 20
_PROGRESS_INTERVAL_S = 0.25


@router.post("/v1/sequences")
async def fit_sequence(request: Request, options: Annotated[SequenceOptions, Query()]) -> Response:
    """Fit a video or its frames, and stream the animation file."""
    video = await _open_pipeline(request, options, sequences.MAX_FRAMES_PER_REQUEST)
    animation, quality = await get_workers(request).run(video.finish)
    counts = {sequences.FRAMES_HEADER: str(len(animation.found)), sequences.FOUND_HEADER: str(animation.found.sum())}
    headers = build_file_response("sequence", attach_warnings(File(b"", options.format, counts), quality)).headers
    del headers["content-length"]
    return StreamingResponse(animation.iter_chunks(options.format), headers=headers)


@router.post("/track")
async def track_video(request: Request, options: Annotated[SequenceOptions, Query()]) -> Response:
    """Fit a video for a job, and stream a `TrackingEvent` on each line."""
    video, workers = await _open_pipeline(request, options, sequences.MAX_FRAMES_PER_JOB), get_workers(request)

    async def generate_events() -> AsyncIterator[TrackingEvent]:
        try:
            while await workers.run(video.advance, _PROGRESS_INTERVAL_S):
                yield TrackingEvent(done=video.fitter.frame_count, total=video.total_frames)
            animation, quality = await workers.run(video.finish)
            count, data = video.fitter.frame_count, await workers.run(animation.encode)
            warnings = format_warnings(quality)
            yield TrackingEvent(done=count, total=count, animation=data, warnings=warnings, warning_codes=quality.codes)
        except RilievoError as error:
            problem = Problem(title=error.title, status=error.status, code=error.code, detail=error.detail)
            yield TrackingEvent(done=video.fitter.frame_count, total=video.total_frames, problem=problem)

    lines = (event.model_dump_json(exclude_none=True) + "\n" async for event in generate_events())
    return StreamingResponse(lines, media_type="application/x-ndjson")


async def _open_pipeline(request: Request, options: SequenceOptions, max_frames: int) -> VideoPipeline:
    mark_long_request()
    uploads = await read_field_uploads(request, "video", "image", max_bytes=_MAX_UPLOAD_BYTES)
    files, is_video = [(upload.filename, upload.data) for upload in uploads], uploads[0].field == "video"
    arguments = get_engine(request), files, options, get_pack_sha256(request)
    return await get_workers(request).run(VideoPipeline, *arguments, is_video=is_video, max_frames=max_frames)
