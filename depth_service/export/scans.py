"""Encodes scan fits at their metric size, for which it infers the scan's unit."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import median_low

import numpy as np

from depth_service.export.headers import attach_warnings
from depth_service.fitting.scans.fitter import ScanFit
from depth_service.morphable_model.face_pack import FacePack
from depth_service.morphable_model.model import MorphableModel
from depth_service.quality.issues import IssueCode, QualityIssue, QualityReport
from depth_service.quality.messages import format_issue
from depth_service.quality.scans import compute_unit_factors, find_scan_gallery_issue
from rilievo.arrays import Array
from rilievo.errors import BadFitError
from rilievo.io.archives import write_npz, write_zip
from rilievo.io.files import File
from rilievo.io.meshes.export import export_mesh
from rilievo.io.meshes.mesh import Mesh
from rilievo.schemas.scans import COVERAGE_HEADER, RESIDUAL_HEADER, ScanOptions

_MAX_LISTED_WARNINGS = 4
_MM_PER_UNIT = {"mm": 1.0, "cm": 10.0, "in": 25.4, "dm": 100.0, "m": 1000.0}
# The maximum ratio between a face's size and the mean size for its shape. A small child's face is 25% smaller.
_INFERRED_UNIT_TOLERANCE, _EXPLICIT_UNIT_TOLERANCE = 1.35, 2.0
# The integer units of depth cameras. Some differ by only 25%, so one is inferred only within this size ratio.
_MM_PER_DEPTH_UNIT = {f"{unit_mm}mm": unit_mm for unit_mm in (0.5, 0.25, 0.2, 0.125, 0.1, 1 / 32)}
_DEPTH_UNIT_TOLERANCE = 1.12


def encode_scan_fits(
    pack: FacePack, fits: Sequence[ScanFit | None], quality: QualityReport, options: ScanOptions
) -> File:
    """Encode the fits as an npz, a PLY file or a zip of PLY files.

    Args:
        pack: The pack whose template was fitted.
        fits: One entry for each scan, None where the fit failed. At least one is not None.
        quality: The issues of the fits. A sequence can have hundreds, so the headers list only the first few.
        options: The format, coordinate frame, unit and frame rate.

    Raises:
        BadFitError: If `options.units` gives the face an implausible size.
    """
    return attach_warnings(_encode_meshes(pack, fits, options), truncate_issues(quality))


def truncate_issues(quality: QualityReport) -> QualityReport:
    """Return the first few issues, followed by one that counts them all if there are more."""
    if (issue_count := len(quality.issues)) <= _MAX_LISTED_WARNINGS:
        return quality
    summary = QualityIssue(IssueCode.MORE_WARNINGS, issue_count, _MAX_LISTED_WARNINGS)
    return QualityReport([*quality.issues[:_MAX_LISTED_WARNINGS], summary])


def _encode_meshes(pack: FacePack, fits: Sequence[ScanFit | None], options: ScanOptions) -> File:
    valid_fits, template, labels = [fit for fit in fits if fit], pack.template, pack.get_labels("scan")
    units, mm_per_unit = infer_unit(valid_fits, options)
    pairs = zip(valid_fits, compute_unit_factors(valid_fits), strict=True)
    frames = [_build_frame_arrays(template, fit, options, mm_per_unit / factor) for fit, factor in pairs]
    has_fit = np.array([fit is not None for fit in fits])
    residual_mm, coverage = max(frame["residual_mm"] for frame in frames), min(frame["coverage"] for frame in frames)
    headers = {RESIDUAL_HEADER: f"{residual_mm:.3f}", COVERAGE_HEADER: f"{coverage:.2f}"}

    if options.format == "ply":
        meshes = [export_mesh(Mesh(frame["vertices"], template.triangles), "ply", labels) for frame in frames]
        if len(fits) == 1:
            return replace(meshes[0], headers=headers)
        names = [f"frame{index:04}.ply" for index in np.flatnonzero(has_fit)]
        return File(write_zip({name: mesh.data for name, mesh in zip(names, meshes, strict=True)}), "zip", headers)
    arrays = frames[0]
    if len(fits) > 1:
        arrays = {name: np.full((len(fits), *array.shape), np.nan, array.dtype) for name, array in arrays.items()}
        for name, array in arrays.items():
            array[has_fit] = [frame[name] for frame in frames]
        neutral = arrays["neutral"][has_fit].mean(axis=0)
        arrays |= {"neutral": neutral, "found": has_fit, "times": np.arange(len(fits)) / options.fps}
    arrays |= {"triangles": template.triangles.astype(np.int32), "mm_per_unit": np.array(mm_per_unit)}
    if issues := [issue for fit in valid_fits if (issue := find_scan_gallery_issue(fit.metrics))]:
        arrays["unfit"] = np.array(format_issue(issues[0]))
    return File(write_npz({**arrays, "units": units, **labels}), "npz", headers)


def _build_frame_arrays(
    template: MorphableModel, fit: ScanFit, options: ScanOptions, mm_per_unit: float
) -> dict[str, Array]:
    scale = fit.transform.scale * mm_per_unit
    head_vertices = (scale * fit.vertices).astype(np.float32)
    return {
        "vertices": head_vertices if options.frame == "head" else fit.transform.to_scan(fit.vertices),
        "neutral": (scale * template.compute_neutral(fit.identity)).astype(np.float32),
        "rotation": fit.transform.rotation,
        "translation": fit.transform.translation * mm_per_unit,
        "expression": fit.expression.astype(np.float32),
        "residual_mm": np.array(scale * fit.metrics.residual_mm),
        "coverage": np.array(fit.metrics.coverage),
    }


def infer_unit(fits: Sequence[ScanFit], options: ScanOptions) -> tuple[str, float]:
    """Return the name of the scan's unit and its length in mm.

    A photogrammetric scan has no unit. It gets "unknown", and the length that gives the face its shape's mean size.
    """
    estimate_mm = 1 / median_low(fit.transform.scale for fit in fits)
    units_mm = _MM_PER_UNIT | _MM_PER_DEPTH_UNIT
    candidates = units_mm if options.fx else _MM_PER_UNIT
    nearest = min(candidates, key=lambda name: abs(math.log(units_mm[name] / estimate_mm)))
    name = options.units or nearest
    ratio, tolerance = units_mm[name] / estimate_mm, _EXPLICIT_UNIT_TOLERANCE
    if not options.units:
        tolerance = _INFERRED_UNIT_TOLERANCE if name in _MM_PER_UNIT else _DEPTH_UNIT_TOLERANCE
    if max(ratio, 1 / ratio) < tolerance:
        return name, units_mm[name]
    if options.units:
        cause = f"With units={name}, the face would be {ratio:.3g} times the mean size"
        raise BadFitError(f"{cause}; the ratio must be from {1 / tolerance:g} to {tolerance:g}. Leave `units` out.")
    return "unknown", estimate_mm
