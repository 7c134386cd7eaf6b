"""Routes that fit faces to photos and render them."""

import asyncio
from typing import Annotated

from fastapi import Path, Query, Request, Response

from gateway.api.guard import create_guarded_router, get_key, get_resources
from gateway.api.operations import ANY_SCOPE, BINARY, describe_file, describe_files, describe_operation, describe_upload
from gateway.api.proxy import build_proxy_response, proxy_to_depth_service
from gateway.storage.group_store import GroupStore
from gateway.upstream.messages import UpstreamRequest, build_query, encode_multipart
from rilievo.errors import BadFitError, IdentityMismatchError, InvalidRequestError, NoFaceError, NotFoundError
from rilievo.io.files import FACE_COUNT_HEADER, build_warning_headers
from rilievo.schemas import faces as schemas
from rilievo.schemas.base import Options
from rilievo.schemas.faces import FaceRecord
from rilievo.schemas.groups import FaceGroup
from rilievo.server.timing import time_stage
from rilievo.server.uploads import read_uploads

router = create_guarded_router("Faces")

FaceId = Annotated[str, Path(description="The `id` that `POST /v1/faces` returned.", max_length=200)]

_IMAGES = describe_files(f"One photo, or up to {schemas.MAX_PHOTOS} photos of one person.")
_PHOTOS = describe_upload({"image": _IMAGES, "video": describe_file("Instead of photos: a video of a turning head.")})
_FIT_ERRORS = (NoFaceError, BadFitError, IdentityMismatchError, NotFoundError)
_PHOTO = describe_upload({"image": describe_file("One photo.")})
_MESH_TYPES = ("model/gltf-binary", "model/obj", "model/stl", "application/zip", BINARY)
_DEPTH_TYPES = ("image/png", "image/tiff", BINARY)
_RECORD_HEADERS = {"cache-control": "no-store", "content-type": "application/json"}
_FIT = describe_operation("faces", body=_PHOTOS, raises=_FIT_ERRORS, status=201)


@router.post("/v1/mesh", **describe_operation("faces", body=_PHOTOS, files=_MESH_TYPES, raises=_FIT_ERRORS))
async def photo_to_mesh(request: Request, options: Annotated[schemas.PhotoToMeshOptions, Query()]) -> Response:
    """Fits a face to one or more photos and returns its mesh. Nothing is stored.

    With `face=all`, a GLB is a scene with a node `face_INDEX` for each face, and any other format is a zip.
    """
    return await proxy_to_depth_service(request, "/v1/mesh", options, options.model)


@router.post("/v1/depth", **describe_operation("faces", body=_PHOTOS, files=_DEPTH_TYPES, raises=_FIT_ERRORS))
async def photo_to_depth(request: Request, options: Annotated[schemas.PhotoToDepthOptions, Query()]) -> Response:
    """Fits a face to one or more photos and returns its depth map. Nothing is stored."""
    return await proxy_to_depth_service(request, "/v1/depth", options, options.model)


@router.post("/v1/normals", **describe_operation("faces", body=_PHOTOS, files=["image/png"], raises=_FIT_ERRORS))
async def photo_to_normals(request: Request, options: Annotated[schemas.PhotoToNormalsOptions, Query()]) -> Response:
    """Fits a face to one or more photos and returns its normal map. Nothing is stored."""
    return await proxy_to_depth_service(request, "/v1/normals", options, options.model)


@router.post("/v1/preview", **describe_operation("faces", body=_PHOTO, files=["image/jpeg"]))
async def photo_to_preview(request: Request) -> Response:
    """Converts a photo in any supported format, such as HEIC, to an upright sRGB JPEG of at most 1600 pixels.

    Nothing is stored.
    """
    return await proxy_to_depth_service(request, "/v1/preview", Options(), None)


@router.post("/v1/faces", response_model=FaceRecord | FaceGroup, **_FIT)
async def fit_face(request: Request, options: Annotated[schemas.FitQuery, Query()]) -> Response:
    """Fits a face and caches it, for this API key only, until `expires_at` at the latest.

    The same photos and options return the same `id` without a second fit. The header `X-Cache` is then `hit`.
    With `face=all`, the response is a `FaceGroup`, in which each face has its own `id`.
    """
    resources, key = get_resources(request), get_key(request)
    resources.depth.require_capacity()
    pack = await resources.packs.resolve(options.model)
    photos = await read_uploads(request, "image")
    if (fields := {photo.field for photo in photos}) not in ({"image"}, {"video"}):
        raise InvalidRequestError("Send each photo in the field `image`, one as the whole body, or one `video`.")
    (field,) = fields

    async def fit_photos() -> bytes:
        body, headers = encode_multipart(field, [(photo.filename or "photo", photo.data) for photo in photos])
        upstream_request = UpstreamRequest("POST", "/fit", build_query(options), body, headers, pack)
        return (await resources.depth.send(upstream_request)).content

    with time_stage("hash"):
        photo_hashes = resources.faces.hash_photos(photo.data for photo in photos)
        face_id = resources.faces.compute_id(key.id, [field, *photo_hashes], options, pack.sha256)
    store = GroupStore(resources.faces) if options.face == "all" else resources.faces
    cached, is_miss = await store.get_or_fit(key.id, face_id, photo_hashes, fit_photos, options.model)
    headers = _RECORD_HEADERS | {"x-cache": "miss" if is_miss else "hit", FACE_COUNT_HEADER: str(cached.face_count)}
    if options.face != "all":
        headers["location"] = f"/v1/faces/{face_id}"
    return Response(cached.record_json, 201, headers)


@router.get("/v1/faces/{face_id}", response_model=FaceRecord, **describe_operation("faces", raises=[NotFoundError]))
async def get_face(request: Request, face_id: FaceId) -> Response:
    """Returns the record of a fitted face."""
    face = await get_resources(request).faces.get(get_key(request).id, face_id)
    return Response(face.record_json, headers=_RECORD_HEADERS)


@router.delete("/v1/faces/{face_id}", **describe_operation("faces", raises=[NotFoundError], status=204))
async def delete_face(request: Request, face_id: FaceId) -> None:
    """Deletes a fitted face from the cache."""
    await get_resources(request).faces.delete(get_key(request).id, face_id)


@router.get("/v1/faces/{face_id}/mesh", **describe_operation("faces", files=_MESH_TYPES, raises=[NotFoundError]))
async def get_mesh(
    request: Request, face_id: FaceId, options: Annotated[schemas.CachedMeshOptions, Query()]
) -> Response:
    """Returns the face as a mesh. Coordinates are in millimetres, except in GLB, which uses metres."""
    return await _render_face(request, face_id, "mesh", options)


@router.get("/v1/faces/{face_id}/depth", **describe_operation("faces", files=_DEPTH_TYPES, raises=[NotFoundError]))
async def get_depth(
    request: Request, face_id: FaceId, options: Annotated[schemas.CachedDepthOptions, Query()]
) -> Response:
    """Returns the face as a depth map. A PNG's depth offset is in the header `X-Depth-Offset-Mm` and in the file."""
    return await _render_face(request, face_id, "depth", options)


@router.get("/v1/faces/{face_id}/normals", **describe_operation("faces", files=["image/png"], raises=[NotFoundError]))
async def get_normals(
    request: Request, face_id: FaceId, options: Annotated[schemas.CachedNormalsOptions, Query()]
) -> Response:
    """Returns the face as a normal map."""
    return await _render_face(request, face_id, "normals", options)


@router.get("/v1/faces/{face_id}/view", **describe_operation("faces", files=["image/png"], raises=[NotFoundError]))
async def get_view(request: Request, face_id: FaceId, options: Annotated[schemas.ViewOptions, Query()]) -> Response:
    """Renders the textured face from a new viewpoint."""
    return await _render_face(request, face_id, "view", options)


@router.get("/v1/template", **describe_operation(*ANY_SCOPE, files=_MESH_TYPES))
async def get_template(request: Request, options: Annotated[schemas.TemplateOptions, Query()]) -> Response:
    """Returns the template mesh. Every fitted face has its vertex order and triangles."""
    upstream_request = UpstreamRequest("GET", "/v1/template", build_query(options))
    return build_proxy_response(await get_resources(request).depth.send(upstream_request))


async def _render_face(request: Request, face_id: str, output_kind: str, options: Options) -> Response:
    resources, key_id = get_resources(request), get_key(request).id
    with time_stage("cache"):
        if isinstance(options, schemas.GroupChoice) and options.face:
            group = await GroupStore(resources.faces).get_by_face(key_id, face_id)
            archive, warnings = await asyncio.to_thread(lambda: (group.encode_archive(), group.read_warnings()))
        else:
            face = await resources.faces.get(key_id, face_id)
            archive, warnings = face.model, face.read_warnings()
    upstream_request = UpstreamRequest("POST", f"/render/{output_kind}", build_query(options), archive)
    response = build_proxy_response(await resources.depth.send(upstream_request))
    response.headers.update(build_warning_headers(*warnings))
    return response
