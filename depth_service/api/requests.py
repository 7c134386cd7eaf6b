"""Request parsing and file responses that all routes of the depth service share."""

from fastapi import Request, Response

from depth_service.pipelines.engine import Engine
from rilievo.errors import InvalidRequestError
from rilievo.io.files import File
from rilievo.server.headers import PACK, get_header
from rilievo.server.requester import mark_long_request
from rilievo.server.uploads import MAX_BODY_BYTES, Upload, read_uploads
from rilievo.server.workers import WorkerPool


def get_engine(request: Request) -> Engine:
    """Return the engine that the app created at start-up."""
    engine: Engine = request.app.state.engine
    return engine


def get_workers(request: Request) -> WorkerPool:
    """Return the pool that runs the app's CPU-bound work."""
    workers: WorkerPool = request.app.state.workers
    return workers


def get_pack_sha256(request: Request) -> str | None:
    """Return the requested pack's SHA-256. The default pack is always None, so that caches hold it only once."""
    sha256 = get_header(request.scope, PACK) or None
    return None if sha256 == get_engine(request).default.pack.sha256 else sha256


async def read_field_uploads(request: Request, *fields: str, max_bytes: int = MAX_BODY_BYTES) -> list[Upload]:
    """Return one or more uploads, which must all be in the same one of `fields`. A raw body is in the first field.

    A video or a scan marks the request as long.
    """
    if not (uploads := await read_uploads(request, fields[0], max_bytes)):
        remedy = f"Send one in the multipart field {_format_fields(fields)}, or as the body."
        raise InvalidRequestError(f"No file was received. {remedy}")
    for upload in uploads:
        if upload.field not in fields:
            remedy = f"Send files in the field {_format_fields(fields)}, and options in the query string."
            raise InvalidRequestError(f"Unknown field '{upload.field[:50]}'. {remedy}")
        if upload.field != uploads[0].field:
            raise InvalidRequestError(f"Fields '{uploads[0].field}' and '{upload.field}' conflict. Send only one.")
    if uploads[0].field != "image":
        mark_long_request()
    return uploads


def _format_fields(fields: tuple[str, ...]) -> str:
    return " or ".join(f"'{name}'" for name in fields)


def build_file_response(stem: str, file: File) -> Response:
    """Return `file` with its headers, under the file name `stem` plus its extension."""
    disposition = "inline" if file.extension == "png" else "attachment"
    headers = {**file.headers, "Content-Disposition": f'{disposition}; filename="{stem}.{file.extension}"'}
    return Response(file.data, headers=headers, media_type=file.media_type)
