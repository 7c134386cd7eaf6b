"""The routes for photos, cached faces and packs. The gateway documents the public ones, and alone calls the others."""

from collections.abc import Callable
from typing import Annotated, TypeVar

from fastapi import Query, Request, Response

from depth_service.api.records import build_fit_record
from depth_service.api.requests import build_file_response, get_engine, get_pack_sha256, get_workers, read_field_uploads
from depth_service.detection.observations import Capture
from depth_service.export.face_archive import decode_face, encode_face
from depth_service.export.groups import encode_scene, get_max_face_count
from depth_service.export.headers import attach_warnings
from depth_service.export.maps import encode_depth_map, encode_normal_map
from depth_service.export.meshes import encode_mesh, encode_template, select_mesh_stages
from depth_service.export.novel_view import encode_view
from depth_service.export.preview import encode_preview
from depth_service.morphable_model.fitted_face import FittedFace
from depth_service.pipelines.engine import Engine
from depth_service.pipelines.gallery_captures import add_gallery_data
from depth_service.pipelines.groups import Group, merge_faces, reconstruct_group, reconstruct_surface
from depth_service.pipelines.photos import Reconstruction
from depth_service.pipelines.selfie_video import FaceSource, open_selfie_video, reconstruct_source
from rilievo.errors import InvalidRequestError
from rilievo.io.files import File
from rilievo.io.group_archive import decode_group_archive, encode_group_archive
from rilievo.io.packs import MAX_PACK_BYTES, read_pack
from rilievo.schemas import faces
from rilievo.schemas.faces import FitOptions, FitQuery, PhotoToDepthOptions, PhotoToMeshOptions, PhotoToNormalsOptions
from rilievo.schemas.groups import GroupManifest
from rilievo.server.requester import mark_long_request
from rilievo.server.routing import create_router
from rilievo.server.timing import time_stage
from rilievo.server.uploads import read_body

Fit = TypeVar("Fit", bound=FitQuery)
Result = TypeVar("Result")

router = create_router()

_CACHE_FLAGS = {"texture": True, "count_faces": True, "for_gallery": True, "for_head": True}


@router.post("/v1/mesh")
async def fit_mesh(request: Request, options: Annotated[PhotoToMeshOptions, Query()]) -> Response:
    """Fit the uploaded photos and return a mesh file."""
    return build_file_response("face", await _process_photos(request, create_mesh_file, options))


@router.post("/v1/depth")
async def fit_depth(request: Request, options: Annotated[PhotoToDepthOptions, Query()]) -> Response:
    """Fit the uploaded photos and return a depth map."""
    return build_file_response("depth", await _process_photos(request, create_depth_file, options))


@router.post("/v1/normals")
async def fit_normals(request: Request, options: Annotated[PhotoToNormalsOptions, Query()]) -> Response:
    """Fit the uploaded photos and return a normal map."""
    return build_file_response("normals", await _process_photos(request, create_normals_file, options))


@router.post("/v1/preview")
async def convert_photo(request: Request) -> Response:
    """Return the uploaded photo as a small JPEG."""
    uploads = await read_field_uploads(request, "image")
    if len(uploads) != 1:
        raise InvalidRequestError(f"Field 'image' has {len(uploads)} files; a preview takes exactly 1.")
    return build_file_response("preview", await get_workers(request).run(encode_preview, uploads[0].data))


@router.post("/fit")
async def fit_face(request: Request, options: Annotated[FitQuery, Query()]) -> Response:
    """Fit the uploaded photos and return the face archive that the gateway caches, or a group archive of them."""
    return Response(await _process_photos(request, create_face_archive, options), media_type="application/zip")


@router.post("/render/mesh")
async def render_mesh(request: Request, options: Annotated[faces.CachedMeshOptions, Query()]) -> Response:
    """Return a mesh file of the face archive or group archive in the body."""
    sessions = get_engine(request).default.sessions

    def encode_archive(archive: bytes) -> File:
        if options.face:
            return encode_scene(*_decode_group(archive), options, sessions)
        return encode_mesh(decode_face(archive), options, sessions)

    return await _render_body(request, "face", encode_archive)


@router.post("/render/depth")
async def render_depth(request: Request, options: Annotated[faces.CachedDepthOptions, Query()]) -> Response:
    """Return a depth map of the face archive or group archive in the body."""
    return await _render_body(request, "depth", lambda body: encode_depth_map(_decode_surface(body, options), options))


@router.post("/render/normals")
async def render_normals(request: Request, options: Annotated[faces.CachedNormalsOptions, Query()]) -> Response:
    """Return a normal map of the face archive or group archive in the body."""
    return await _render_body(
        request, "normals", lambda body: encode_normal_map(_decode_surface(body, options), options)
    )


@router.post("/render/view")
async def render_view(request: Request, options: Annotated[faces.ViewOptions, Query()]) -> Response:
    """Return a novel view of the face archive in the body."""
    sessions = get_engine(request).default.sessions
    return await _render_body(request, "view", lambda body: encode_view(decode_face(body), options, sessions))


@router.get("/v1/template")
async def get_template(request: Request, options: Annotated[faces.TemplateOptions, Query()]) -> Response:
    """Return the mean face of the default pack."""
    file = await get_workers(request).run(encode_template, get_engine(request).default.pack, options)
    return build_file_response("template", file)


@router.put("/packs/{sha256}", status_code=204)
async def load_pack(request: Request, sha256: str) -> None:
    """Validate the pack in the body and load it into this replica."""
    pack = await get_workers(request).run(read_pack, await read_body(request, MAX_PACK_BYTES))
    if pack.sha256 != sha256:
        raise InvalidRequestError(f"The pack's SHA-256 is {pack.sha256}, not the hash in the path. Send it again.")
    await get_workers(request).run(get_engine(request).load_pack, pack)


def create_mesh_file(engine: Engine, source: FaceSource, options: PhotoToMeshOptions, sha256: str | None) -> File:
    """Run the photo pipeline of the pack `sha256` on photos or a video, and encode the mesh."""
    pipeline = engine.get_pipeline(sha256, options.method)
    flags = select_mesh_stages(options)
    if options.face == "all":
        group, quality = reconstruct_group(pipeline, source, options, get_max_face_count(options), **flags)
        with time_stage("write"):
            return attach_warnings(encode_scene(group.results, group.manifest, options, pipeline.sessions), quality)
    result = reconstruct_source(pipeline, source, options, **flags)
    with time_stage("write"):
        return attach_warnings(encode_mesh(result.face, options, pipeline.sessions), result.quality)


def create_depth_file(engine: Engine, source: FaceSource, options: PhotoToDepthOptions, sha256: str | None) -> File:
    """Run the photo pipeline of the pack `sha256` on photos or a video, and encode the depth map."""
    surface, quality = reconstruct_surface(engine.get_pipeline(sha256, options.method), source, options)
    with time_stage("write"):
        return attach_warnings(encode_depth_map(surface, options), quality)


def create_normals_file(engine: Engine, source: FaceSource, options: PhotoToNormalsOptions, sha256: str | None) -> File:
    """Run the photo pipeline of the pack `sha256` on photos or a video, and encode the normal map."""
    surface, quality = reconstruct_surface(engine.get_pipeline(sha256, options.method), source, options)
    with time_stage("write"):
        return attach_warnings(encode_normal_map(surface, options), quality)


def create_face_archive(engine: Engine, source: FaceSource, options: FitQuery, sha256: str | None) -> bytes:
    """Run the photo pipeline of the pack `sha256` on photos or a video, and encode the face for the cache."""
    pipeline = engine.get_pipeline(sha256, options.method)

    def encode_result(result: Reconstruction, fit_options: FitOptions) -> bytes:
        # A group's estimated focal length is in `fit_options`, but the record must not report it as given.
        record = build_fit_record(pipeline.pack, result, fit_options.model_copy(update={"focal_px": options.focal_px}))
        return encode_face(add_gallery_data(pipeline, result, fit_options), record)

    def encode_member(capture: Capture, fit_options: FitOptions) -> bytes:
        return encode_result(pipeline.reconstruct(capture, fit_options, **_CACHE_FLAGS), fit_options)

    if options.face == "all":
        group = Group.detect(pipeline, source, options).map_faces(encode_member).require_any_face()
        return encode_group_archive(group.results, group.manifest)
    return encode_result(reconstruct_source(pipeline, source, options, **_CACHE_FLAGS), options)


async def _process_photos(
    request: Request, process: Callable[[Engine, FaceSource, Fit, str | None], Result], options: Fit
) -> Result:
    uploads = await read_field_uploads(request, "image", "video")
    engine, workers, sha256 = get_engine(request), get_workers(request), get_pack_sha256(request)
    if options.method in ("jdl", "cdl") or options.face == "all":
        mark_long_request()
    if uploads[0].field == "image":
        return await workers.run(process, engine, [upload.data for upload in uploads], options, sha256)
    files = [(upload.filename, upload.data) for upload in uploads]
    video = await workers.run(open_selfie_video, engine, files, options, sha256)
    return await workers.run(process, engine, video, options, sha256)


async def _render_body(request: Request, stem: str, render: Callable[[bytes], File]) -> Response:
    archive = await read_body(request)
    with time_stage("write"):
        return build_file_response(stem, await get_workers(request).run(render, archive))


def _decode_group(archive: bytes) -> tuple[dict[int, FittedFace], GroupManifest]:
    files, manifest = decode_group_archive(archive)
    return {index: decode_face(data) for index, data in files.items()}, manifest


def _decode_surface(archive: bytes, options: faces.GroupChoice) -> FittedFace:
    return merge_faces(_decode_group(archive)[0]) if options.face else decode_face(archive)
