"""Estimates the one focal length that all faces of a photo share, from their stretch away from the optical axis."""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from depth_service.detection.landmarks import Landmarks
from depth_service.fitting.landmark_fit import LandmarkObservation, fit_landmarks
from depth_service.geometry.cameras import Camera
from depth_service.geometry.virtual_camera import VirtualCamera
from depth_service.morphable_model.face_pack import LandmarkModel
from rilievo.errors import BadFitError

# A ratio is a focal length divided by the long side of the image.
_TRIAL_RATIOS, _CANDIDATE_RATIOS = np.array([0.45, 0.65, 1.0, 3.0]), np.geomspace(0.375, 4.0, 250)
_PRIOR_RATIO, _PRIOR_LOG_STD = 1.1, 0.35
# The landmark network sees only part of a stretch, so landmarks suggest a focal length that is longer by this factor.
_LANDMARK_BIAS = 1.2
_MAX_FACE_COUNT = 12


def estimate_group_focal_px(
    model: LandmarkModel, faces: Sequence[Landmarks], size: tuple[int, int], principal_point: tuple[float, float]
) -> float:
    """Return the focal length in pixels under which `faces`, in an image of `size`, have the most typical shapes."""
    cameras = [Camera(ratio * max(size), *size, principal_point) for ratio in _TRIAL_RATIOS]
    outermost = sorted(faces, key=lambda face: -math.dist((face.region.x, face.region.y), principal_point))
    costs = np.zeros(len(cameras))
    for face in outermost[:_MAX_FACE_COUNT]:
        with suppress(BadFitError):
            costs += [_measure_shape_cost(model, face, camera) for camera in cameras]
    shape_costs = np.polyval(np.polyfit(1 / _TRIAL_RATIOS, costs, 3), 1 / (_LANDMARK_BIAS * _CANDIDATE_RATIOS))
    prior_costs = (np.log(_CANDIDATE_RATIOS / _PRIOR_RATIO) / _PRIOR_LOG_STD) ** 2
    return float(_CANDIDATE_RATIOS[(shape_costs + prior_costs).argmin()] * max(size))


def _measure_shape_cost(model: LandmarkModel, face: Landmarks, camera: Camera) -> float:
    """Return the squared norm of the identity that fits `face` after `camera` is rotated toward it."""
    virtual = VirtualCamera.look_at(camera, face.region.x, face.region.y, math.ceil(face.region.side))
    observation = LandmarkObservation(virtual.to_virtual_points(face.points), virtual.size, camera.focal_px)
    identity = fit_landmarks(model, [observation], 1).identity
    return float(identity @ identity)
