"""Summarises what a capture shows of a face, as the inputs of the calibrated corrections and errors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from depth_service.fitting.scans.fitter import ScanFit
from depth_service.measurement.landmarks import SIDES, LandmarkLocator, LandmarkPositions
from depth_service.morphable_model.fitted_face import FaceView, FittedFace
from rilievo.arrays import Array, Floats, Mask
from rilievo.schemas.faces import FitRecord
from rilievo.schemas.measurements import MEASUREMENT_LANDMARKS

# The indices of the detected points, left and right, that correct the width of each pair.
DETECTED_PAIRS = {
    "endocanthion": (362, 133),
    "exocanthion": (263, 33),
    "zygion": (454, 234),
    "alare": (294, 64),
    "cheilion": (291, 61),
}
# Detected points count fully up to the first angle between the camera and the front, and not at all from the second.
_FRONTAL_DEGREES = 12, 30
_EXPRESSION_SCALE_MM, _MAX_RESIDUAL_MM, _MEAN_IPD_MM = 3.0, 4.0, 63.0
_REST_OFFSET_MM = 1.0  # the fit of a face at rest has an expression that moves landmarks by up to this
_FULL_PARALLAX_DEGREES = 70  # the angle between two views from which depth counts as measured
# Without a focal length, the error of the perspective grows as the fitted distance falls to the first value.
# With one, it counts as that of the calibration's photos whose distance was estimated correctly.
_CLOSE_DISTANCE_MM, _STUDIO_DISTANCE_MM = 600, 2000
_DOUBTFUL_CODES = {
    "occluded", "cropped_face", "high_reprojection_error", "atypical_proportions", "low_confidence", "extreme_pose",
    "not_human", "child", "low_resemblance", "atypical_shape", "cluttered_scan",
}  # fmt: skip
_NEIGHBOUR_COUNT = 12


@dataclass(frozen=True)
class Evidence:
    """The landmarks of a fit, with the features that predict their corrections and the errors of the distances."""

    positions: LandmarkPositions
    shift_features: Mapping[str, Floats]  # (F,) for each pair of landmarks that is corrected
    variance_terms: Mapping[str, float | Floats]  # non-negative; one value, or (M,) by measurement
    relative_scale_error: float
    ipd_mm: float | None = None  # the known distance between the pupils


def collect_photo_evidence(locator: LandmarkLocator, face: FittedFace, record: FitRecord) -> Evidence:
    """Describe a fit to photos or to a video's key frames. Only the most frontal view's landmarks are used."""
    cameras = np.array([view.pose.camera_in_head for view in face.views])
    distances_mm = np.linalg.norm(cameras, axis=1)
    directions = cameras / distances_mm[:, None]
    index = int(directions[:, 2].argmax())
    view, view_record, cosine = face.views[index], record.views[index], float(directions[index, 2].clip(0, 1))
    max_angle_degrees = np.degrees(np.arccos((directions @ directions.T).min().clip(-1, 1)))
    parallax = min(max_angle_degrees / _FULL_PARALLAX_DEGREES, 1)
    positions, expressive = locator.locate(face.neutral), locator.locate(view.vertices)
    offsets_mm = {name: float(np.linalg.norm(expressive[name] - point)) for name, point in positions.items()}
    is_doubtful = not _DOUBTFUL_CODES.isdisjoint(record.warning_codes)
    pupils, has_focal_length = view_record.pupils, view_record.camera.source != "estimated"
    distance_mm = _STUDIO_DISTANCE_MM if has_focal_length else max(distances_mm[index], _CLOSE_DISTANCE_MM)
    hides_eyes = "occluded" in record.warning_codes and not (pupils and (pupils.left or pupils.right))
    points = np.array(list(expressive.values()))
    is_outside = ~np.any([_is_in_frame(view, points) for view in face.views], axis=0)
    terms: dict[str, float | Floats] = {
        "constant": 1.0,
        "single_direction": 1 - parallax,
        "turned_head": 1 - cosine**2,
        "expression": (_average_by_measurement(offsets_mm) - _REST_OFFSET_MM).clip(0),
        "pixel_size": (distances_mm[index] / view.camera.focal_px) ** 2,
        "estimated_distance": (1000 / distance_mm) ** 2,
        "no_detail": float(not record.detail and len(face.views) == 1),
        "no_pupil_model": float(pupils is None),
        "hidden_eyes": float(hides_eyes),
        "doubtful_fit": float(not hides_eyes) if is_doubtful else _weight_missing(positions, is_outside),
        "mesh_pupils": float(record.ipd_mm is None),
    }
    features = {}
    if pupils and not is_doubtful:  # the corrections hold for the landmark network that also finds pupils
        frontality = np.interp(np.degrees(np.arccos(cosine)), _FRONTAL_DEGREES, (1, 0))
        # In a turned view, the only detected width is that of the pupils, which set the scale.
        mesh_ipd_mm = float(np.linalg.norm(positions["pupil_left"] - positions["pupil_right"]))
        pupil_residual_mm = (1 - frontality) * ((record.ipd_mm or mesh_ipd_mm) - mesh_ipd_mm) / 2
        size = mesh_ipd_mm / _MEAN_IPD_MM  # makes the corrections proportional to the face
        for name, indices in DETECTED_PAIRS.items():
            fitted = np.array([expressive[f"{name}_{side}"] for side in SIDES])
            detected = unproject_points(view, np.array([view_record.landmarks[i] for i in indices]), fitted)
            residual_mm = np.clip((detected - fitted)[:, 0] @ (0.5, -0.5) / size, -_MAX_RESIDUAL_MM, _MAX_RESIDUAL_MM)
            offset_mm = np.mean([offsets_mm[f"{name}_{side}"] for side in SIDES]) / size
            weight = frontality * np.exp(-((offset_mm / _EXPRESSION_SCALE_MM) ** 2))
            features[name] = np.r_[size * np.array([1, parallax, weight, weight * residual_mm]), pupil_residual_mm]
    return Evidence(positions, features, terms, record.scale.relative_error, record.ipd_mm)


def collect_scan_evidence(
    locator: LandmarkLocator, fits: Sequence[ScanFit], neutral: Floats, codes: Sequence[str], scale_error: float
) -> Evidence:
    """Describe the `fits` to scans of one person, whose (V, 3) neutral face in mm is `neutral`."""
    positions = locator.locate(neutral)
    points = np.array(list(positions.values()))
    squared_distances = np.square(neutral).sum(axis=1) - 2 * points @ neutral.T  # minus a constant for each point
    neighbours = np.argpartition(squared_distances, _NEIGHBOUR_COUNT)[:, :_NEIGHBOUR_COUNT]
    missing_fractions = 1 - np.mean([fit.metrics.is_on_scan[neighbours] for fit in fits], axis=(0, 2))
    terms: dict[str, float | Floats] = {
        # A fit to a scan ignores colour, so the landmarks are taken to be as uncertain as those from several photos.
        "constant": 1.0,
        "mesh_pupils": 1.0,
        "doubtful_fit": _weight_missing(positions, missing_fractions) if _DOUBTFUL_CODES.isdisjoint(codes) else 1.0,
        "scan_noise": float(np.mean([fit.metrics.noise_mm**2 for fit in fits])),
        "scan_expression": float(np.mean([fit.expression @ fit.expression for fit in fits])),
    }
    return Evidence(positions, {}, terms, scale_error)


def unproject_points(view: FaceView, points_px: Floats, nearby: Floats) -> Floats:
    """Return the (N, 3) head-frame points at the (N, 2) pixels, with the camera depths of the (N, 3) `nearby`."""
    rays = np.c_[(points_px - view.camera.centre) / view.camera.focal_px, np.ones(len(points_px))]
    return np.asarray((rays * view.pose.to_camera(nearby)[:, 2:] - view.pose.translation) @ view.pose.rotation)


def _is_in_frame(view: FaceView, points: Floats) -> Mask:
    """Return whether each of the (N, 3) head-frame `points` projects into the view's image."""
    camera, camera_points = view.camera, view.pose.to_camera(points)
    points_px = camera.focal_px * camera_points[:, :2] / camera_points[:, 2:] + camera.centre
    return np.asarray(((points_px >= 0) & (points_px < (camera.width, camera.height))).all(axis=1))


def _weight_missing(positions: LandmarkPositions, missing_fractions: Array) -> Floats:
    """Return the (M,) shares of an occluded face's variance: a landmark outside the capture is likewise inferred."""
    return _average_by_measurement(dict(zip(positions, missing_fractions.astype(float), strict=True))) ** 2


def _average_by_measurement(values: Mapping[str, float]) -> Floats:
    return np.array([(values[first] + values[second]) / 2 for first, second in MEASUREMENT_LANDMARKS.values()])
