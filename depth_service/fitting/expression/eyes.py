"""Measures the opening and the gaze of each eye, and converts them to blendshape weights.

The subject's left eye comes first. Lengths are mm in the head frame.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import njit

from depth_service.morphable_model.expression_model import EYE_CORNERS, LEADING_LANDMARKS, LOWER_LIDS, UPPER_LIDS
from rilievo.arrays import Floats
from rilievo.schemas.blendshapes import BLENDSHAPE_INDICES, BLENDSHAPE_NAMES, EYE_LOOK_DEGREES, SIDES

# From the eye's centre of rotation to the iris as it appears through the cornea.
IRIS_DISTANCE_MM = 10.5
IS_EYE_SHAPE = np.array([name.startswith("eye") for name in BLENDSHAPE_NAMES])
# The landmark network leaves up to 30% of an average opening between closed lids.
_CLOSED_GAP_MM, _PUPIL_GAPS_MM = 2.6, (3.2, 4.8)
# A blink starts at this fraction of the opening that the subject's shape, smile and gaze explain, within bounds.
_BLINK_ONSET, _MIN_ONSET_MM, _MAX_ONSET_MM = 0.8, 4.2, 7.0
_WIDE_RATIOS = 1.2, 1.5  # to that opening
# The sines of the head's yaw at which the far eye is hidden by the nose, and still reliable.
_FAR_EYE_SINES = 0.82, 0.5
# Smaller differences between the eyes are mostly the network's noise.
_WINK_DIFFERENCES_MM, _VERGENCE_NOISE_DEGREES = (1.5, 3.0), 8.0
# The network pulls both eyes toward one opening, so a wink keeps a wider gap than a blink. A wink starts and is
# complete at these ratios of the gaps, as far as the wider gap is that of an open eye.
_WINK_RATIOS, _OPEN_GAPS_MM = (0.68, 0.52), (3.4, 4.4)
# Between these pixel sizes, the gap of a narrow eye becomes unreliable, and only a nearly closed one is a blink.
_COARSE_PIXELS_MM, _COARSE_ONSET_MM = (2.0, 3.0), 3.2
_MAX_GAZE_DEGREES = 45.0
_SIGNS = 1, -1  # of each eye's x
_LOOK_DEGREES = np.array(list(EYE_LOOK_DEGREES.values()))  # in, out, up and down
# The indices of each eye's blendshapes.
_LOOK_INDICES = np.array([[BLENDSHAPE_INDICES[name + side] for name in EYE_LOOK_DEGREES] for side in SIDES])
_BLINK_INDICES, _WIDE_INDICES, _SQUINT_INDICES = (
    np.array([BLENDSHAPE_INDICES[name + side] for side in SIDES]) for name in ("eyeBlink", "eyeWide", "eyeSquint")
)
_CORNERS, _UPPER, _LOWER = (
    (landmarks[..., None] == LEADING_LANDMARKS).mean(axis=1) for landmarks in (EYE_CORNERS, UPPER_LIDS, LOWER_LIDS)
)
# Maps the leading landmarks to the midpoint of each eye's corners, then to each vector from lower to upper lid.
_SUMMARY_MATRIX = np.concatenate([_CORNERS, _UPPER - _LOWER])


class _Eye(NamedTuple):
    """What one image shows of one eye."""

    gap_mm: float  # between the lids' landmarks
    rest_gap_mm: float  # the same on the subject's face at rest
    yaw: float  # degrees
    pitch: float
    visibility: float  # 1, falling to 0 as the head turns the eye away
    pupil_confidence: float  # from 0 for a closed or hidden eye to 1


def summarize_eyes(points: Floats) -> Floats:
    """Reduce the model's (N, D) landmarks to (4, D): the midpoints of both eyes' corners, then both lid gaps."""
    return np.asarray(_SUMMARY_MATRIX @ points[: len(LEADING_LANDMARKS)])


@njit(cache=True)
def solve_eyes(
    weights: Floats,
    rest: Floats,
    detected: Floats,
    iris_rays: Floats,
    pose: tuple[Floats, Floats],
    eyeball_offset: Floats,
    closures: Floats,
    pixel_mm: float,
) -> tuple[Floats, tuple[bool, bool]]:
    """Set the eyes' entries of the (52,) `weights`, and return the (2, 2) gaze and whether each pupil is visible.

    Args:
        weights: The weights of the other blendshapes, some of which also move the lids.
        rest: `summarize_eyes` of the landmarks on the face at rest.
        detected: `summarize_eyes` of the detected landmarks, as camera-frame x / z and y / z.
        iris_rays: (2, 2), likewise.
        pose: The head-to-camera rotation and translation.
        eyeball_offset: From the midpoint of the left eye's corners to its centre of rotation.
        closures: `EyelidModel.closures`.
        pixel_mm: The size of an image pixel on the face.
    """
    eyes = [_measure_eye(side, rest, detected, iris_rays[side], pose, eyeball_offset) for side in range(2)]
    coarseness = _compute_ramp(pixel_mm, *_COARSE_PIXELS_MM)
    winks = np.array([(1 - coarseness) * _measure_wink(eyes[side], eyes[1 - side]) for side in range(2)])
    left, right = [eyes[side].pupil_confidence * (1 - winks[side]) for side in range(2)]
    gaze = _estimate_gaze(eyes[0], eyes[1], left, right)
    for side in range(2):
        outward, up = _SIGNS[side] * gaze[side, 0], gaze[side, 1]
        for direction, degrees in enumerate((-outward, outward, up, -up)):
            weights[_LOOK_INDICES[side, direction]] = _compute_ramp(degrees, 0.0, _LOOK_DEGREES[direction])
    _set_lid_weights(weights, eyes, closures, winks, coarseness)
    return gaze, (left > 0, right > 0)


@njit(error_model="numpy")
def _measure_eye(
    side: int, rest: Floats, detected: Floats, iris_ray: Floats, pose: tuple[Floats, Floats], eyeball_offset: Floats
) -> _Eye:
    (rotation, translation), (u, v), (gap_u, gap_v) = pose, detected[side], detected[2 + side]
    depth_mm = _compute_dot(rotation[2], rest[side]) + translation[2]
    up_u, up_v = rotation[0, 1] - u * rotation[2, 1], rotation[1, 1] - v * rotation[2, 1]
    squared_length, rest_gap = max(up_u * up_u + up_v * up_v, 1e-6), rest[2 + side]
    x, y, z = (
        _compute_dot(rotation[0], rest_gap),
        _compute_dot(rotation[1], rest_gap),
        _compute_dot(rotation[2], rest_gap),
    )
    gap_mm = depth_mm * (gap_u * up_u + gap_v * up_v) / squared_length
    rest_gap_mm = ((x - u * z) * up_u + (y - v * z) * up_v) / squared_length
    # The gaze is where the iris's ray meets the sphere on which the iris moves.
    to_camera, iris = np.empty(3), np.empty(3)
    for axis in range(3):
        (along_u, along_v, along_z), sign = rotation[:, axis], 1 if axis else _SIGNS[side]
        to_camera[axis] = -(along_u * u + along_v * v + along_z) / math.sqrt(u * u + v * v + 1)
        offset_mm = depth_mm * (along_u * (iris_ray[0] - u) + along_v * (iris_ray[1] - v))
        iris[axis] = (offset_mm - sign * eyeball_offset[axis]) / IRIS_DISTANCE_MM
    along = _compute_dot(iris, to_camera)
    step = math.sqrt(max(1 + along * along - _compute_dot(iris, iris), 0.05)) - along
    x, y, z = iris[0] + step * to_camera[0], iris[1] + step * to_camera[1], iris[2] + step * to_camera[2]
    yaw = min(max(math.degrees(math.atan2(x, z)), -_MAX_GAZE_DEGREES), _MAX_GAZE_DEGREES)
    pitch = min(max(math.degrees(math.atan2(y, math.hypot(x, z))), -_MAX_GAZE_DEGREES), _MAX_GAZE_DEGREES)
    visibility = _compute_ramp(-_SIGNS[side] * to_camera[0], *_FAR_EYE_SINES)
    return _Eye(gap_mm, rest_gap_mm, yaw, pitch, visibility, visibility * _compute_ramp(gap_mm, *_PUPIL_GAPS_MM))


@njit(error_model="numpy")
def _measure_wink(eye: _Eye, other: _Eye) -> float:
    """Return the evidence, from 0 to 1, that `eye` is closed while `other` is open."""
    reliability = min(eye.visibility, other.visibility) ** 2 * _compute_ramp(other.gap_mm, *_OPEN_GAPS_MM)
    return reliability * _compute_ramp(eye.gap_mm / max(other.gap_mm, _CLOSED_GAP_MM), *_WINK_RATIOS)


@njit(error_model="numpy")
def _estimate_gaze(left: _Eye, right: _Eye, left_weight: float, right_weight: float) -> Floats:
    """Return each eye's yaw and pitch in degrees. The weights are the confidences of the pupils.

    The eyes move together, so a closed or hidden one follows the other. With neither, the gaze is straight ahead.
    """
    total = max(left_weight + right_weight, 1.0)
    yaw = (left_weight * left.yaw + right_weight * right.yaw) / total
    pitch = (left_weight * left.pitch + right_weight * right.pitch) / total
    excess = max(abs(left.yaw - right.yaw) - _VERGENCE_NOISE_DEGREES, 0.0) * min(left_weight, right_weight)
    vergence = math.copysign(excess / 2, left.yaw - right.yaw)
    return np.array(((yaw + vergence, pitch), (yaw - vergence, pitch)))


@njit(error_model="numpy")
def _set_lid_weights(weights: Floats, eyes: list[_Eye], closures: Floats, winks: Floats, coarseness: float) -> None:
    """Set the blink, wide and squint weights in place, so that together they never close more than the opening."""
    blinks, wides = np.empty(2), np.empty(2)
    for side, eye in enumerate(eyes):
        closure = _compute_dot(closures[side], weights)
        explained_mm = eye.rest_gap_mm * (1 - closure)
        onset_mm = min(max(_BLINK_ONSET * explained_mm, _MIN_ONSET_MM), _MAX_ONSET_MM)
        onset_mm += coarseness * (_COARSE_ONSET_MM - onset_mm)
        # An eye that a smile narrows is still open at a smaller gap.
        blinks[side] = _compute_ramp(eye.gap_mm, onset_mm, _CLOSED_GAP_MM * (1 - _compute_ramp(closure, 0.0, 1.5)))
        wides[side] = _compute_ramp(eye.gap_mm / max(explained_mm, eye.rest_gap_mm, _MIN_ONSET_MM), *_WIDE_RATIOS)
    for side in range(2):
        blink = max(_couple_eyes(eyes, blinks, side) * (1 - winks[1 - side]), winks[side])
        weights[_WIDE_INDICES[side]] = (1 - blink) * _couple_eyes(eyes, wides, side)
        weights[_SQUINT_INDICES[side]] *= 1 - blink
        # A smile also narrows the eye, so less of a blink closes it. A squint yields if there is no opening left.
        if _compute_dot(closures[side], weights) > 1:
            weights[_SQUINT_INDICES[side]] = 0
        weights[_BLINK_INDICES[side]] = _compute_ramp(blink * (1 - _compute_dot(closures[side], weights)), 0.0, 1.0)


@njit(error_model="numpy")
def _couple_eyes(eyes: list[_Eye], values: Floats, side: int) -> float:
    """Return one of the (2,) `values`. They differ only if both eyes are visible and their gaps clearly differ."""
    left_weight, right_weight = eyes[0].visibility + 1e-9, eyes[1].visibility + 1e-9
    mean = (left_weight * values[0] + right_weight * values[1]) / (left_weight + right_weight)
    independence = _compute_ramp(abs(eyes[0].gap_mm - eyes[1].gap_mm), *_WINK_DIFFERENCES_MM)
    return float(mean + min(left_weight, right_weight, 1.0) * independence * (values[side] - mean))


@njit(error_model="numpy")
def _compute_ramp(value: float, start: float, end: float) -> float:
    """Map `start` to 0 and `end` to 1, and clamp the result to that range."""
    return min(max(0.0, (value - start) / (end - start)), 1.0)


@njit(error_model="numpy")
def _compute_dot(first: Floats, second: Floats) -> float:
    total = 0.0
    for index in range(len(first)):
        total += first[index] * second[index]
    return total
