"""Measures the distance between the pupils as an optician does: for a subject who looks straight into the distance."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from depth_service.detection.detector import FaceDetector
from depth_service.detection.observations import FaceObservation
from depth_service.fitting.expression.eyes import IRIS_DISTANCE_MM, summarize_eyes
from depth_service.fitting.expression.solver import SubjectSolver
from depth_service.fitting.view import ViewParameters
from depth_service.geometry.cameras import build_head_rotation
from rilievo.arrays import Floats

_CROP_SCALES = (1.0, 0.8)
# Standard deviations: of a measurement from the front, its growth with yaw and pixel size, and of the mesh's own value.
_FRONTAL_STD_MM, _TURNED_STD_MM, _STD_PX, _MESH_STD_MM = 0.4, 1.8, 0.3, 1.8
# A gaze this close to the camera's direction is taken to converge on the camera, or on the screen beside it.
_FIXATION_DEGREES = 15.0, 30.0
_INVERSE_DEPTH_BIAS = 0.25  # in 1/m: without a known focal length, the fit puts a studio portrait too close


@dataclass(frozen=True)
class PupilDistance:
    """A distance on the fitted face, with its standard deviation."""

    value_mm: float
    std_mm: float


def refine_irises(detector: FaceDetector, face: FaceObservation) -> Floats:
    """Return the (2, 2) centres in pixels of the left and right iris, averaged over four more landmark passes."""
    region, centres = face.landmarks.region, []
    for scale, mirrored in product(_CROP_SCALES, (False, True)):
        crop = replace(region, side=scale * region.side)
        irises = detector.locate_landmarks(face.image, crop, mirrored=mirrored).irises
        assert irises is not None
        centres.append(irises[::-1, 0, :2])
    return np.asarray(np.mean(centres, axis=0))


def measure_pupil_distance(
    subject: SubjectSolver, pupils_px: Floats, gaze_degrees: Floats, view: ViewParameters
) -> PupilDistance:
    """Measure the distance in one image, from the (2, 2) result of `refine_irises` and the (2, 2) gaze."""
    model, camera, origin = subject.solver.model, view.camera, view.pose.camera_in_head
    centre = summarize_eyes(subject.points)[:2].mean(axis=0) + model.eyeball_offset * (0, 1, 1)
    gaze = build_head_rotation(gaze_degrees[:, 0].mean(), gaze_degrees[:, 1].mean(), 0)[:, 2]
    # Eyes that turn together keep their distance, and their pupils stay in one frontal plane.
    rays = np.c_[(pupils_px - camera.centre) / camera.focal_px, np.ones(2)] @ view.rotation
    left, right = origin + rays * (centre[2] + IRIS_DISTANCE_MM * gaze[2] - origin[2]) / rays[:, 2:]
    distance_mm, camera_mm = math.dist(left, right) - model.pupil_inset_mm, math.dist(origin, centre)
    to_camera = (origin - centre) / camera_mm
    fixation = np.interp(math.degrees(math.acos(min(gaze @ to_camera, 1))), _FIXATION_DEGREES, (1, 0))
    per_mm = max(1 / camera_mm - (0 if view.known_focal_px else _INVERSE_DEPTH_BIAS / 1000), 0)
    vergence_factor = 1 + fixation * IRIS_DISTANCE_MM * gaze[2] ** 2 * per_mm
    std_mm = math.hypot(_FRONTAL_STD_MM, _TURNED_STD_MM * to_camera[0], _STD_PX / view.scale)
    return PupilDistance(float(distance_mm * vergence_factor), std_mm)


def combine_pupil_distances(mesh_distance_mm: float, measurements: Sequence[PupilDistance]) -> PupilDistance:
    """Return the inverse-variance mean of the measurements and of the distance between the mesh's own pupils."""
    estimates = [PupilDistance(mesh_distance_mm, _MESH_STD_MM), *measurements]
    precisions = np.array([estimate.std_mm**-2 for estimate in estimates])
    # The images show the same eyes, so the errors of many measurements do not average out.
    precisions[1:] *= precisions[1:].max(initial=0) / precisions[1:].sum(initial=1e-9)
    value_mm = np.average([estimate.value_mm for estimate in estimates], weights=precisions)
    return PupilDistance(float(value_mm), float(precisions.sum() ** -0.5))
