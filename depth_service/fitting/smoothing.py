"""Removes jitter from a track without adding lag.

Each frame is replaced by a local linear regression over the frames on both sides, with bilateral weights in time and
value. A static head is averaged over many frames, constant-velocity motion is unchanged, and a blink or an abrupt
movement does not leak into adjacent frames.
"""

from itertools import permutations

import numpy as np
import scipy

from rilievo.arrays import Floats
from rilievo.schemas.blendshapes import BLENDSHAPE_INDICES, BLENDSHAPE_NAMES
from rilievo.server.scheduler import run_checkpoint

_TIME_STD_S, _MAX_FRAME_OFFSET = 0.15, 15
_NOISE_MULTIPLIER = 3.0
_NOISE_PERCENTILE = 30
_FACE_RADIUS_MM, _GAZE_MM_PER_DEGREE = 50.0, 0.1
_POSE_JITTER_MM, _EXPRESSION_JITTER_MM, _BLENDSHAPE_JITTER_MM = 1.5, 0.5, 1.2
_JAW_TIME_STD_S = 0.04
# On renders of speech, the fit finds 89% of the jaw's movement, and takes part of it for rounded lips.
_JAW_GAIN, _JAW_PER_FUNNEL = 1.12, 0.2
_CLOSE_PER_JAW = 0.85  # the weight of `mouthClose` that undoes the parting of the lips by `jawOpen`


def smooth_track(times: Floats, values: Floats, max_jitter_mm: float) -> Floats:
    """Return the (T, K) smoothed values.

    Args:
        times: (T,) timestamps in seconds.
        values: (T, K) parameters, scaled so that Euclidean distances between rows are mm on the face.
        max_jitter_mm: Larger changes are treated as motion rather than noise.
    """
    if len(times) < 3:
        return values
    # Estimate the noise from the second differences in the low-motion parts of the track.
    accelerations = np.linalg.norm(np.diff(values, 2, axis=0), axis=1)
    std_mm = float(np.clip(_NOISE_MULTIPLIER * np.percentile(accelerations, _NOISE_PERCENTILE), 1e-3, max_jitter_mm))
    # Sums for the weighted regression, of w (weight), t (time offset) and v (value offset).
    sum_w, sum_wt, sum_wtt = np.ones(len(times)), np.zeros(len(times)), np.zeros(len(times))
    sum_wv, sum_wtv = np.zeros_like(values), np.zeros_like(values)
    for offset in range(1, min(_MAX_FRAME_OFFSET + 1, len(times))):
        run_checkpoint()
        dt, dv = (times[offset:] - times[:-offset]) / _TIME_STD_S, values[offset:] - values[:-offset]
        weights = np.exp(-(dt**2 + np.einsum("tk,tk->t", dv, dv) / std_mm**2) / 2)
        for frames, sign in ((slice(None, -offset), 1), (slice(offset, None), -1)):
            sum_w[frames] += weights
            sum_wt[frames] += sign * weights * dt
            sum_wtt[frames] += weights * dt**2
            sum_wv[frames] += (sign * weights)[:, None] * dv
            sum_wtv[frames] += (weights * dt)[:, None] * dv
    sum_wtt += 0.01
    determinant = sum_w * sum_wtt - sum_wt**2
    return np.asarray(values + (sum_wtt[:, None] * sum_wv - sum_wt[:, None] * sum_wtv) / determinant[:, None])


def smooth_poses(times: Floats, rotations: Floats, translations: Floats) -> tuple[Floats, Floats]:
    """Smooth (T, 9) rotations and (T, 3) translations in mm, and return them as (T, 3, 3) and (T, 3).

    Each parameter is scaled by its effect on the image, which is small for depth.
    """
    depths = translations[:, 2:].astype(np.float64)
    median_depth = np.median(depths)
    lateral = translations[:, :2] * median_depth / depths
    track = np.c_[rotations * _FACE_RADIUS_MM / 2, lateral, np.log(depths) * _FACE_RADIUS_MM]
    smoothed = smooth_track(times, track, _POSE_JITTER_MM)
    depths = np.exp(smoothed[:, 11:] / _FACE_RADIUS_MM)
    matrices = smoothed[:, :9].reshape(-1, 3, 3) / (_FACE_RADIUS_MM / 2)
    matrices = scipy.spatial.transform.Rotation.from_matrix(matrices).as_matrix()
    return matrices, np.c_[smoothed[:, 9:11] * depths / median_depth, depths]


def smooth_coefficients(times: Floats, coefficients: Floats, components: Floats) -> Floats:
    """Smooth the (T, K) `coefficients` of the (K, V, 3) expression `components` in mm."""
    rms_mm = np.sqrt((components**2).sum(axis=2).mean(axis=1)) + 1e-6
    return np.asarray(smooth_track(times, coefficients * rms_mm, _EXPRESSION_JITTER_MM) / rms_mm)


def smooth_blendshapes(times: Floats, weights: Floats, gaze: Floats, targets: Floats) -> tuple[Floats, Floats]:
    """Smooth (T, 52) `weights` of the (52, V, 3) `targets` in mm and (T, 4) gaze angles, which become (T, 2, 2).

    The eyes, the brows and the rest are smoothed apart, so that speech leaves no jitter in the eyes. A weight counts by
    its largest offset, which makes a blink of a single frame a large movement.
    """
    scales_mm = np.r_[np.linalg.norm(targets, axis=2).max(axis=1).clip(1), [_GAZE_MM_PER_DEGREE] * 4].astype(np.float32)
    groups = np.array([name.startswith("eye") + 2 * name.startswith("brow") for name in BLENDSHAPE_NAMES] + [1] * 4)
    values = np.c_[weights, gaze] * scales_mm
    for group in np.unique(groups):
        values[:, groups == group] = smooth_track(times, values[:, groups == group], _BLENDSHAPE_JITTER_MM)
    values /= scales_mm
    return _add_jaw_inertia(times, values[:, :-4].clip(0, 1)), values[:, -4:].reshape(-1, 2, 2)


def _add_jaw_inertia(times: Floats, weights: Floats) -> Floats:
    """Open the jaw in the (T, 52) `weights` to its mean over adjacent frames, in place, without moving the lips.

    One frame shows the lips far better than the jaw, which would snap shut with them at every "b" and "m".
    """
    jaw, close, funnel = (weights[:, BLENDSHAPE_INDICES[name]] for name in ("jawOpen", "mouthClose", "mouthFunnel"))
    targets = _JAW_GAIN * (jaw + _JAW_PER_FUNNEL * funnel)
    sums, totals = targets.astype(float), np.ones(len(times))
    for offset in range(1, min(_MAX_FRAME_OFFSET + 1, len(times))):
        factors = np.exp(-(((times[offset:] - times[:-offset]) / _JAW_TIME_STD_S) ** 2) / 2)
        for frames, others in permutations((slice(None, -offset), slice(offset, None))):
            sums[frames] += factors * targets[others]
            totals[frames] += factors
    increases = ((sums / totals).clip(0, 1) - jaw).clip(0)
    jaw += increases
    close += _CLOSE_PER_JAW * increases
    return weights
