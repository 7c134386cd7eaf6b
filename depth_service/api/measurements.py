"""Fits a capture and measures the face, for the routes and for `rilievo measure`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from statistics import median_low
from weakref import WeakKeyDictionary

import numpy as np
import scipy

from depth_service.api.records import build_fit_record
from depth_service.export.scans import infer_unit, truncate_issues
from depth_service.measurement.calibration import CALIBRATION_PATH, Calibration
from depth_service.measurement.evidence import Evidence, collect_photo_evidence, collect_scan_evidence
from depth_service.measurement.landmarks import LandmarkLocator, compute_distances_mm
from depth_service.morphable_model.fitted_face import FittedFace
from depth_service.pipelines.engine import Engine
from depth_service.pipelines.expressions import MESH_PUPIL_SCALE_ERROR, PRIOR_SCALE_ERROR
from depth_service.pipelines.selfie_video import FaceSource, open_selfie_video, reconstruct_source
from depth_service.quality.issues import IssueCode
from depth_service.quality.messages import format_warnings
from rilievo.arrays import Floats
from rilievo.errors import BadFitError, InvalidRequestError
from rilievo.io.bundles import NamedFile
from rilievo.io.meshes.mesh import Mesh
from rilievo.schemas.faces import FitRecord
from rilievo.schemas.measurements import (
    MEASUREMENT_LANDMARKS,
    CaptureMeasurementOptions,
    Measurement,
    Measurements,
    MeasurementScale,
    MeasurementSource,
)
from rilievo.schemas.scans import ScanOptions
from rilievo.server.timing import time_stage

# A three-year-old's face is about a fifth smaller than the adult size that it is given.
_CHILD_SCALE_ERROR = 0.2
_SCANNER_SCALE_ERROR = 0.01
# An inferred unit that puts the face further than this from its expected size may be a coincidence.
_MAX_PLAUSIBLE_SIZE_ERROR = 2.5 * PRIOR_SCALE_ERROR

_locators = WeakKeyDictionary[Engine, LandmarkLocator]()  # weak, so that a closed `Local` frees its engine


def measure_capture(
    engine: Engine,
    field: MeasurementSource,
    files: Sequence[NamedFile],
    options: CaptureMeasurementOptions,
    sha256: str | None,
) -> Measurements:
    """Measure the one person in `files`, which are of the kind `field`, with the pack `sha256`."""
    if conflicts := options.model_dump(exclude=options.select_for(field).model_fields_set, exclude_defaults=True):
        raise InvalidRequestError(f"The option '{min(conflicts)}' does not apply to the field '{field}'. Omit it.")
    if field == "scan":
        return _measure_scans(engine, files, options, sha256)
    pipeline = engine.get_pipeline(sha256, options.method)
    source: FaceSource = [data for _, data in files]
    if field == "video":
        source = open_selfie_video(engine, files, options, sha256)
    result = reconstruct_source(pipeline, source, options, texture=False, count_faces=True)
    return measure_face(engine, result.face, build_fit_record(pipeline.pack, result, options))


def measure_face(engine: Engine, face: FittedFace, record: FitRecord) -> Measurements:
    """Measure a face that was fitted to photos or a video with any pack."""
    with time_stage("measure"):
        locator = get_locator(engine)
        if not np.array_equal(face.triangles, locator.triangles):
            face = _convert_to_template(engine, face)
        evidence = collect_photo_evidence(locator, face, record)
        if IssueCode.CHILD in record.warning_codes and record.scale.source == "prior":
            evidence = replace(evidence, relative_scale_error=_CHILD_SCALE_ERROR)
        scale = MeasurementScale(source=record.scale.source, relative_error=evidence.relative_scale_error)
        return _build_result(evidence, scale, record.faces_found, record.warnings, record.warning_codes)


def get_locator(engine: Engine) -> LandmarkLocator:
    """Return the locator for the topology of the built-in face packs."""
    if engine not in _locators:
        _locators[engine] = LandmarkLocator(engine.default.pack.template)
    return _locators[engine]


@cache
def _load_calibration() -> Calibration:
    return Calibration.model_validate_json(CALIBRATION_PATH.read_bytes())


def _convert_to_template(engine: Engine, face: FittedFace) -> FittedFace:
    """Register the built-in template to a face with another topology. Each vertex moves as its nearest one does."""
    try:
        fit = engine.get_scan_pipeline(None).fit_scan(Mesh(face.neutral.astype(float), face.triangles))
    except BadFitError as error:
        raise BadFitError(f"The landmarks cannot be located on the template of the pack '{face.model}'.") from error
    neutral = fit.transform.to_scan(fit.vertices)
    nearest = scipy.spatial.KDTree(face.neutral).query(neutral)[1]
    views = tuple(replace(view, vertices=neutral + (view.vertices - face.neutral)[nearest]) for view in face.views)
    return replace(face, neutral=neutral, views=views)


def _measure_scans(
    engine: Engine, files: Sequence[NamedFile], options: CaptureMeasurementOptions, sha256: str | None
) -> Measurements:
    scan_options = ScanOptions(**options.model_dump(include={"units", "fx", "fy", "cx", "cy"}))
    locator = get_locator(engine)
    has_template = np.array_equal(engine.get_pipeline(sha256).pack.template.triangles, locator.triangles)
    pipeline = engine.get_scan_pipeline(sha256 if has_template else None)
    outcomes, quality = pipeline.fit_scans(files, scan_options)
    fits, template, quality = [fit for fit in outcomes if fit], pipeline.pack.template, truncate_issues(quality)
    units, mm_per_unit = infer_unit(fits, scan_options)
    size = mm_per_unit * median_low(fit.transform.scale for fit in fits)  # not the mean: a scan may have another unit
    shapes = [fit.vertices - template.compute_expression_offsets(fit.expression) for fit in fits]
    neutral: Floats = size * np.mean(shapes, axis=0)
    if options.ipd_mm:
        neutral *= options.ipd_mm / template.measure_pupil_distance_mm(neutral)
        scale = MeasurementScale(source="ipd", relative_error=MESH_PUPIL_SCALE_ERROR)
    elif units == "unknown":
        scale = MeasurementScale(source="prior", relative_error=PRIOR_SCALE_ERROR)
    else:
        size_error = abs(math.log(size))
        is_certain = options.units or size_error < _MAX_PLAUSIBLE_SIZE_ERROR
        scale_error = _SCANNER_SCALE_ERROR if is_certain else round(size_error, 3)
        scale = MeasurementScale(source="scan", relative_error=scale_error)
    evidence = collect_scan_evidence(locator, fits, neutral, quality.codes, scale.relative_error)
    return _build_result(evidence, scale, 1, format_warnings(quality), quality.codes)


def _build_result(
    evidence: Evidence, scale: MeasurementScale, face_count: int, warnings: list[str], codes: list[str]
) -> Measurements:
    calibration = _load_calibration()
    positions = calibration.correct_landmarks(evidence)
    distances_mm = compute_distances_mm(positions)
    rows = zip(distances_mm, calibration.predict_errors_mm(evidence, distances_mm), strict=True)
    measurements = {
        name: Measurement(value_mm=round(value_mm, 2), error_mm=round(error_mm, 2), landmarks=landmarks)
        for (name, landmarks), (value_mm, error_mm) in zip(MEASUREMENT_LANDMARKS.items(), rows, strict=True)
    }
    points = {name: point.round(2).tolist() for name, point in positions.items()}
    return Measurements(
        scale=scale,
        measurements=measurements,
        landmarks=points,
        faces_found=face_count,
        warnings=warnings,
        warning_codes=codes,
    )
