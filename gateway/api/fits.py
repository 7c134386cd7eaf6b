"""Routes that fit the template to videos and raw scans."""

from typing import Annotated

from fastapi import Query, Request, Response

from gateway.api.guard import create_guarded_router
from gateway.api.operations import BINARY, describe_file, describe_files, describe_operation, describe_upload
from gateway.api.proxy import proxy_to_depth_service
from rilievo.errors import BadFitError, InvalidMeshError, NoFaceError, NotFoundError
from rilievo.schemas.scans import MAX_SCANS, ScanOptions
from rilievo.schemas.sequences import SequenceOptions
from rilievo.server.requester import mark_long_request

router = create_guarded_router("Videos and scans")

_VIDEO = describe_file("A video in MP4, MOV, WebM, AVI, MPEG or GIF format.")
_SEQUENCE_BODY = describe_upload({"video": _VIDEO, "image": describe_files("The frames, instead of a video.")})
_SEQUENCE_ERRORS = (NoFaceError, BadFitError, NotFoundError)
_SEQUENCE_TYPES = [BINARY, "model/gltf-binary", "text/csv"]
_TRACK = describe_operation("faces", body=_SEQUENCE_BODY, files=_SEQUENCE_TYPES, raises=_SEQUENCE_ERRORS)
_SCANS = describe_files(f"Up to {MAX_SCANS} meshes, point clouds or depth images, or a zip of them.")
_SCAN_BODY = describe_upload({"scan": _SCANS})
_SCAN_ERRORS = (BadFitError, InvalidMeshError, NotFoundError)
_FIT = describe_operation("faces", body=_SCAN_BODY, files=[BINARY, "application/zip"], raises=_SCAN_ERRORS)


@router.post("/v1/sequences", **_TRACK)
async def video_to_sequence(request: Request, options: Annotated[SequenceOptions, Query()]) -> Response:
    """Tracks one face through a video, and fits one identity plus a pose and an expression for each frame.

    Nothing is stored. The header `X-Frames` gives the number of frames, and `X-Frames-Found` the number with a face.
    Send a long video to `/v1/jobs?kind=sequence`.
    """
    mark_long_request()
    return await proxy_to_depth_service(request, "/v1/sequences", options, options.model, stream_response=True)


@router.post("/v1/fits", **_FIT)
async def scan_to_mesh(request: Request, options: Annotated[ScanOptions, Query()]) -> Response:
    """Fits the template to raw scans in any units and orientation. Nothing is stored.

    The headers `X-Residual-Mm` and `X-Coverage` report the quality of the fit.
    """
    mark_long_request()
    return await proxy_to_depth_service(request, "/v1/fits", options, options.model)
