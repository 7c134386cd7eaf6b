"""Routes for anthropometric measurements."""

from typing import Annotated

from fastapi import Query, Request, Response

from gateway.api.faces import FaceId
from gateway.api.guard import create_guarded_router, get_key, get_resources
from gateway.api.operations import describe_file, describe_files, describe_operation, describe_upload
from gateway.api.proxy import build_proxy_response, proxy_to_depth_service
from gateway.upstream.messages import UpstreamRequest, build_query
from rilievo.errors import BadFitError, IdentityMismatchError, InvalidMeshError, NoFaceError, NotFoundError
from rilievo.schemas.faces import MAX_PHOTOS
from rilievo.schemas.measurements import CaptureMeasurementOptions, MeasurementOptions, Measurements

router = create_guarded_router("Measurements")

_FIELDS = {
    "image": describe_files(f"One photo, or up to {MAX_PHOTOS} photos of one person."),
    "video": describe_file("Instead of photos: a video of a turning head."),
    "scan": describe_files("Instead of photos: a mesh, point cloud or depth image, or several of one person."),
}
_ERRORS = (NoFaceError, BadFitError, IdentityMismatchError, InvalidMeshError, NotFoundError)
_MEASURE = describe_operation("faces", body=describe_upload(_FIELDS), files=["text/csv"], raises=_ERRORS)
_GET = describe_operation("faces", files=["text/csv"], raises=[BadFitError, NotFoundError])


@router.post("/v1/measurements", response_model=Measurements, **_MEASURE)
async def measure_face(request: Request, options: Annotated[CaptureMeasurementOptions, Query()]) -> Response:
    """Measures one face between named landmarks, with an error for each value. Nothing is stored.

    A photo does not determine size, so pass `ipd_mm` if you know it.
    """
    return await proxy_to_depth_service(request, "/v1/measurements", options, options.model)


@router.get("/v1/faces/{face_id}/measurements", response_model=Measurements, **_GET)
async def get_measurements(
    request: Request, face_id: FaceId, options: Annotated[MeasurementOptions, Query()]
) -> Response:
    """Measures a fitted face. The landmarks match its mesh with `expression=neutral`."""
    resources = get_resources(request)
    face = await resources.faces.get(get_key(request).id, face_id)
    upstream_request = UpstreamRequest("POST", "/render/measurements", build_query(options), face.model)
    return build_proxy_response(await resources.depth.send(upstream_request))
