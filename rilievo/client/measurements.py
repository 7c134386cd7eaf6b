"""Client methods that measure faces."""
# ruff: noqa: A002  # `format` is the name of the HTTP option

from typing import Any, Unpack

from rilievo.client import keywords
from rilievo.client.inputs import Photos, Scans, Source, build_file_parts, build_photo_parts, build_scan_parts
from rilievo.client.results import fetch_file, fetch_record
from rilievo.client.steps import ApiRequest, Operation, Steps
from rilievo.errors import InvalidRequestError
from rilievo.io.files import File
from rilievo.schemas.faces import FaceRecord
from rilievo.schemas.measurements import MeasurementFormat, Measurements
from rilievo.schemas.names import escape_path_segment


class MeasurementRoutes:
    """Pass exactly one of `photos`, `video` and `scan`. `photos` may also be a record from `fit`."""

    @Operation
    def measurements(
        self,
        photos: Photos | FaceRecord | None = None,
        *,
        video: Source | None = None,
        scan: "Scans | None" = None,
        **options: Unpack[keywords.Measurement],
    ) -> Steps[Measurements]:
        """Return one face's landmarks, and the distances between them in millimetres with their errors."""
        return fetch_record(Measurements, _build_request(photos, video, scan, **options))

    @Operation
    def measurements_file(
        self,
        photos: Photos | FaceRecord | None = None,
        format: MeasurementFormat = "csv",
        *,
        video: Source | None = None,
        scan: "Scans | None" = None,
        **options: Unpack[keywords.Measurement],
    ) -> Steps[File]:
        """Return the measurements as a file in `format`."""
        file = yield from fetch_file(_build_request(photos, video, scan, format=format, **options))
        return File(file.data, format, file.headers)


def _build_request(
    photos: Photos | FaceRecord | None, video: Source | None, scan: "Scans | None", **options: Any
) -> ApiRequest:
    if sum(source is not None for source in (photos, video, scan)) != 1:
        raise InvalidRequestError("Pass exactly one of `photos`, `video` and `scan`.")
    if isinstance(photos, FaceRecord):
        return ApiRequest("GET", f"/v1/faces/{escape_path_segment(photos.id)}/measurements", options)
    if photos is not None:
        parts = build_photo_parts(photos)
    elif video is not None:
        parts = build_file_parts("video", video)
    else:
        assert scan is not None
        parts = build_scan_parts(scan)
    return ApiRequest("POST", "/v1/measurements", options, parts)
