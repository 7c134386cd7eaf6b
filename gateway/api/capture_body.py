"""Request bodies that contain a capture. Meshes are forwarded unchanged, and other inputs are fitted first."""

import re
from dataclasses import replace
from typing import cast, get_args

from fastapi import Request

from gateway.api.guard import get_key, get_resources
from gateway.api.operations import describe_file, describe_files, describe_json_body, describe_upload
from gateway.upstream.captures import Source
from gateway.upstream.input_hashes import build_face_headers, build_file_headers
from gateway.upstream.messages import StreamedBody, UpstreamRequest, encode_multipart
from rilievo import errors
from rilievo.errors import InvalidRequestError
from rilievo.io.files import FACE_COUNT_HEADER
from rilievo.io.media_kinds import detect_source
from rilievo.schemas.captures import EnrolQuery, FittingOptions
from rilievo.schemas.faces import MAX_PHOTOS
from rilievo.schemas.galleries import SequenceBody, Signatures
from rilievo.server.uploads import iter_multipart_parts, parse_boundary

CAPTURE_BODY = describe_upload(
    {
        "sequence": describe_files("An npz with `vertices` and `triangles`, or one mesh file per frame, or their zip."),
        "topology": describe_file("A mesh that gives the triangles, when `sequence` holds only vertices."),
        "signature": describe_file("A response from `/v1/signatures`."),
        "image": describe_files(f"One photo, or up to {MAX_PHOTOS} photos of one person."),
        "video": describe_file("A video of one person."),
        "scan": describe_files("Raw scans or point clouds."),
        "face_id": {"type": "string", "description": "The id of a face from `/v1/faces`.", "example": ""},
    }
)
CAPTURE_BODY["content"] |= describe_json_body(SequenceBody, Signatures)["content"]
CAPTURE_BODY["required"] = False
_FIT_ERRORS = (errors.InvalidMeshError, errors.NoFaceError, errors.MultipleFacesError, errors.BadFitError)
_MISMATCH_ERRORS = (errors.TopologyMismatchError, errors.SourceMismatchError, errors.IdentityMismatchError)
CAPTURE_ERRORS = (errors.NotFoundError, errors.ConflictError, *_FIT_ERRORS, *_MISMATCH_ERRORS)

_HEAD_BYTES = 512
_FITTED_FIELDS = {*get_args(Source), "face_id"}
_FITTING_OPTIONS = FittingOptions.model_fields.keys() - {"check_person"}  # which applies to every capture
_MESH_FILE = re.compile(rb'; name="(sequence|signature|topology)"; filename="[^"]')
_ONLY_FACE_ID = re.compile(rb'face_id=(\w*)|\s*\{\s*"face_id"\s*:\s*"(\w*)"\s*}\s*')  # as `curl -d` sends it
_ONE_CAPTURE = "Send one capture: one of `sequence`, `signature`, `image`, `video`, `scan` and `face_id`."


async def prepare_capture_request(
    request: Request, upstream: UpstreamRequest, gallery: str | None, options: FittingOptions
) -> tuple[UpstreamRequest, dict[str, str]]:
    """Return `upstream` with a body that the signature service can read, and headers for the client's response.

    Args:
        request: The client's request.
        upstream: The request to the signature service, with the client's body as a `StreamedBody`.
        gallery: The gallery whose pinned pack and source apply, if any.
        options: The options for fitting a photo, a video or a scan.
    """
    assert isinstance(upstream.body, StreamedBody)
    resources, key_id = get_resources(request), get_key(request).id
    boundary, head = parse_boundary(request.headers.get("content-type")), await upstream.body.read_head(_HEAD_BYTES)
    face_ids = [options.face_id] if options.face_id is not None else []
    parts: list[tuple[str, str, slice]] = []
    if boundary is None:
        if match := _ONLY_FACE_ID.fullmatch(head):
            face_ids.append((match[1] or match[2] or b"").decode())
        fields: set[str] = {detect_source(head) or "sequence"} if head and not match else set()
    elif _MESH_FILE.search(head):
        fields = {"sequence"}  # the common case, detected without reading the whole body
    else:
        body = await upstream.body.read_all()
        parts = list(iter_multipart_parts(body, boundary))
        face_ids += [body[span][:200].decode(errors="replace") for field, _, span in parts if field == "face_id"]
        fields = {field for field, _, _ in parts} - {"face_id"}

    if not face_ids and not fields & _FITTED_FIELDS:
        if unexpected := options.model_fields_set & _FITTING_OPTIONS:
            raise InvalidRequestError(f"Query parameter '{min(unexpected)}' requires `image`, `video` or `scan`.")
        return upstream, {}
    if len(fields) + len(face_ids) > 1:
        raise InvalidRequestError(_ONE_CAPTURE)
    forwarded = {name: value for name, value in upstream.headers.items() if not name.startswith("content-")}
    if face_ids:
        if unexpected := options.model_fields_set & _FITTING_OPTIONS - {"face_id"}:
            raise InvalidRequestError(f"Query parameter '{min(unexpected)}' does not apply to a fitted face.")
        face = await resources.faces.get(key_id, face_id := face_ids[0].strip())
        if isinstance(options, EnrolQuery):
            forwarded |= build_face_headers(face_id, face.photo_hashes, options)
        npz = await resources.captures.convert_cached_face(gallery, face, options)
        return replace(upstream, body=npz, headers=forwarded), {}
    source, body = cast(Source, fields.pop()), await upstream.body.read_all()
    files = [memoryview(body)[span] for _, _, span in parts] or [memoryview(body)]
    headers = {"content-type": upstream.headers.get("content-type", "")}
    if boundary is None:
        body, headers = encode_multipart(source, [(source, body)])
    fit = await resources.captures.fit(gallery, source, body, headers, options)
    if isinstance(options, EnrolQuery):
        forwarded |= await build_file_headers(resources.faces, source, files, options)
    count_header = {name: fit.headers[name] for name in fit.headers.keys() & {FACE_COUNT_HEADER.lower()}}
    return replace(upstream, body=fit.content, headers=forwarded), count_header
