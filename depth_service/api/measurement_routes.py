"""The routes that measure an uploaded capture or a cached face."""

from typing import Annotated, cast, get_args

from fastapi import Query, Request, Response

from depth_service.api.measurements import measure_capture, measure_face
from depth_service.api.requests import build_file_response, get_engine, get_pack_sha256, get_workers, read_field_uploads
from depth_service.export.face_archive import decode_face, decode_record
from rilievo.io.files import FACE_COUNT_HEADER, File
from rilievo.io.measurement_tables import encode_measurement_row
from rilievo.schemas.measurements import CaptureMeasurementOptions, MeasurementOptions, Measurements, MeasurementSource
from rilievo.server.routing import create_router
from rilievo.server.uploads import read_body

router = create_router()


@router.post("/v1/measurements")
async def measure_upload(request: Request, options: Annotated[CaptureMeasurementOptions, Query()]) -> Response:
    """Fit the uploaded photos, video or scans, and return the measurements."""
    uploads = await read_field_uploads(request, *get_args(MeasurementSource))
    field, files = cast(MeasurementSource, uploads[0].field), [(upload.filename, upload.data) for upload in uploads]
    arguments = get_engine(request), field, files, options, get_pack_sha256(request)
    return _build_response(await get_workers(request).run(measure_capture, *arguments), options)


@router.post("/render/measurements")
async def measure_archive(request: Request, options: Annotated[MeasurementOptions, Query()]) -> Response:
    """Return the measurements of the face archive in the body."""
    archive, engine = await read_body(request), get_engine(request)
    result = await get_workers(request).run(lambda: measure_face(engine, decode_face(archive), decode_record(archive)))
    return _build_response(result, options)


def _build_response(result: Measurements, options: MeasurementOptions) -> Response:
    data = encode_measurement_row(result) if options.format == "csv" else result.model_dump_json().encode()
    file = File(data, options.format, {FACE_COUNT_HEADER: str(result.faces_found)})
    file = file.with_warnings(result.warnings, result.warning_codes)
    if options.format == "csv":
        return build_file_response("measurements", file)
    return Response(file.data, headers=file.headers, media_type=file.media_type)
