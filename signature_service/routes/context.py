"""The resources and request handling that the routes share."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from fastapi import Request

from rilievo.errors import BadFitError
from rilievo.server.headers import ERASURE_MARKER, INPUT_HASH, PHOTO_HASHES
from rilievo.server.requester import mark_long_request
from rilievo.server.scheduler import run_checkpoint
from rilievo.server.timing import time_stage
from rilievo.server.uploads import read_uploads
from rilievo.server.workers import WorkerPool
from signature_service.captures import AnyCapture, Capture, read_capture
from signature_service.enrolment import Provenance
from signature_service.galleries import GalleryService

Result = TypeVar("Result")


@dataclass(frozen=True)
class Context:
    """The resources that the app creates at start-up."""

    galleries: GalleryService
    workers: WorkerPool
    backup_lock: asyncio.Lock  # one backup at a time, since deriving its key uses 128 MB


def get_context(request: Request) -> Context:
    """Return the resources of the app that serves `request`."""
    context: Context = request.app.state.context
    return context


async def read_provenance(request: Request) -> Provenance:
    """Parse the gateway's headers. A request without a marker gets the current one, so call this before reading the
    body.
    """
    if ERASURE_MARKER in request.headers:
        marker = int(request.headers[ERASURE_MARKER])
    else:
        marker = await run_with_galleries(request, GalleryService.read_erasure_marker)
    photo_hashes = bytes.fromhex(request.headers.get(PHOTO_HASHES, "").replace(",", ""))
    return Provenance(marker, photo_hashes, bytes.fromhex(request.headers.get(INPUT_HASH, "")) or None)


async def run_with_galleries(request: Request, function: Callable[[GalleryService], Result]) -> Result:
    """Call `function` with the gallery service in a worker thread, and return its result."""
    context = get_context(request)
    return await context.workers.run(function, context.galleries)


async def run_backup(request: Request, function: Callable[[GalleryService], Result]) -> Result:
    """Call `function` as `run_with_galleries` does, but as long work and after any other export or import."""
    mark_long_request()
    async with get_context(request).backup_lock:
        return await run_with_galleries(request, function)


async def run_with_capture(
    request: Request, function: Callable[[GalleryService, AnyCapture], Result], *, is_decision: bool = True
) -> Result:
    """Parse the request's capture, and call `function` with the gallery service and the capture in a worker thread.

    If `is_decision`, a capture that is marked `unfit` raises `BadFitError` instead.
    """
    uploads = await read_uploads(request, "sequence")

    def parse_and_call(service: GalleryService) -> Result:
        with time_stage("read"):
            capture = read_capture(uploads)
        run_checkpoint()
        if is_decision and isinstance(capture, Capture) and capture.unfit:
            raise BadFitError.from_gallery_rejection(capture.unfit)
        return function(service, capture)

    return await run_with_galleries(request, parse_and_call)
