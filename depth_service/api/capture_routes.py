"""The internal routes that convert a capture for a gallery, and return the npz for the signature service."""

import asyncio
from typing import Annotated

from fastapi import Query, Request, Response

from depth_service.api.requests import get_engine, get_pack_sha256, get_workers, read_field_uploads
from depth_service.detection.observations import Capture
from depth_service.embedding.embedder import FaceEmbedder
from depth_service.export.face_archive import decode_gallery_face
from depth_service.export.meshes import encode_neutral_meshes
from depth_service.pipelines import gallery_captures as captures
from depth_service.pipelines.appearance_captures import AppearancePipeline
from depth_service.pipelines.groups import Group
from depth_service.pipelines.photos import PhotoPipeline
from rilievo.errors import InvalidRequestError
from rilievo.io.archives import write_npz
from rilievo.io.files import FACE_COUNT_HEADER
from rilievo.io.group_archive import encode_group_archive
from rilievo.schemas.captures import ConversionOptions
from rilievo.schemas.faces import FitOptions, reject_all_faces
from rilievo.schemas.galleries import Features
from rilievo.server.requester import mark_long_request
from rilievo.server.routing import create_router
from rilievo.server.uploads import read_body

router = create_router()

_DOWNLOAD_POLL_INTERVAL_S = 0.05


@router.post("/capture")
async def convert_capture(request: Request, options: Annotated[ConversionOptions, Query()]) -> Response:
    """Fit or embed the photos, the video or the scans of one subject. For face=all, return a group archive."""
    engine, workers = get_engine(request), get_workers(request)
    uploads = await read_field_uploads(request, "image", "video", "scan")
    source, files = uploads[0].field, [(upload.filename, upload.data) for upload in uploads]
    if inapplicable := options.model_fields_set & ({"face"} if source == "scan" else {"fx", "fy", "cx", "cy"}):
        raise InvalidRequestError(f"Option `{min(inapplicable)}` does not apply to the field `{source}`. Leave it out.")
    embedder, sha256 = await _select_models(request, "shape" if source == "scan" else options.features)
    images = [data for _, data in files]
    if source == "video":
        reject_all_faces(options.face, "a video")
    if options.face == "all":
        mark_long_request()
        return await workers.run(lambda: _convert_group(engine.get_pipeline(sha256), embedder, images))
    fit_options = FitOptions(face=options.face, check_person=options.check_person)
    if source == "image":
        return await workers.run(
            lambda: _convert_photos(engine.get_pipeline(sha256), embedder, images, fit_options, options.is_probe)
        )
    if source == "video":
        capture = await workers.run(captures.VideoCapture, engine, files, fit_options, sha256)

    def create_npz() -> bytes:
        if source == "scan":
            return encode_neutral_meshes(captures.fit_scan_capture(engine.get_scan_pipeline(sha256), files, options))
        if embedder is None:
            return encode_neutral_meshes(captures.fit_video_capture(capture))
        return write_npz(AppearancePipeline(capture.pipeline, embedder, options.is_probe).embed_video(capture))

    return Response(await workers.run(create_npz))


@router.post("/capture/face")
async def convert_cached_face(request: Request, options: Annotated[ConversionOptions, Query()]) -> Response:
    """Extract the meshes from the face archive in the body, or embed its crops."""
    archive, pipeline, check_person = await read_body(request), get_engine(request).default, options.check_person
    embedder, _ = await _select_models(request, options.features)

    def create_npz() -> bytes:
        face = decode_gallery_face(archive)
        # A face that an earlier release cached has no crops, so its default is `shape`.
        if embedder and (options.features or face.gallery_arrays):
            appearance = AppearancePipeline(pipeline, embedder, options.is_probe)
            return write_npz(appearance.embed_cached_face(face, check_person=check_person))
        return encode_neutral_meshes(captures.get_cached_capture(pipeline, face, check_person=check_person))

    return Response(await get_workers(request).run(create_npz))


@router.get("/embedder", status_code=204)
async def require_embedder(request: Request) -> None:
    """Fail with the remedy if the built-in embedding network is unavailable."""
    await _select_models(request, "appearance")


def _convert_photos(
    pipeline: PhotoPipeline, embedder: FaceEmbedder | None, images: list[bytes], options: FitOptions, is_probe: bool
) -> Response:
    if embedder is None:
        meshes = captures.fit_photo_capture(pipeline, images, options)
        return Response(encode_neutral_meshes(meshes), headers={FACE_COUNT_HEADER: str(meshes.face_count)})
    arrays = AppearancePipeline(pipeline, embedder, is_probe).embed_photos(images, options)
    headers = {FACE_COUNT_HEADER: str(arrays.pop("face_count"))}
    return Response(write_npz(arrays), headers=headers)


def _convert_group(pipeline: PhotoPipeline, embedder: FaceEmbedder | None, images: list[bytes]) -> Response:
    def encode_face(capture: Capture, options: FitOptions) -> bytes:
        if embedder is None:
            return encode_neutral_meshes(captures.fit_neutral_meshes(pipeline, capture, options))
        return write_npz(AppearancePipeline(pipeline, embedder, is_probe=True).embed_capture(capture, options))

    group = Group.detect(pipeline, images, FitOptions(), multi_pass=embedder is None)
    outcome = group.map_faces(encode_face)
    archive = encode_group_archive(outcome.results, outcome.manifest)
    return Response(archive, headers={FACE_COUNT_HEADER: str(len(group.observations))})


async def _select_models(request: Request, features: Features | None) -> tuple[FaceEmbedder | None, str | None]:
    """Return the embedder, or None for `shape`, and the hash of the face pack. The request's pack may be either."""
    engine, sha256 = get_engine(request), get_pack_sha256(request)
    if features == "shape":
        return None, sha256
    if embedder := engine.find_uploaded_embedder(sha256):
        return embedder, None
    builtin = engine.builtin_embedder
    if builtin.loaded:
        return builtin.loaded, sha256
    # Otherwise the features of a new gallery would depend on how soon after the first start its first capture arrives.
    while builtin.is_downloading:
        await asyncio.sleep(_DOWNLOAD_POLL_INTERVAL_S)
    return await get_workers(request).run(builtin.require if features else builtin.find), sha256
