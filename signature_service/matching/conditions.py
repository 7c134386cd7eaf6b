"""The pose and the image quality of a frame, which are stored as extra columns after its N features."""

import numpy as np

from rilievo.arrays import Floats

CONDITION_COUNT = 4  # yaw and pitch in degrees, the face's size in pixels, and its sharpness
# The stored columns are this small, so that they do not decide which frames are outliers.
_STORAGE_SCALE = 1e-3
_DEFAULTS = np.array([0, 0, 200, 2], np.float32)  # a sharp frontal photo
_LOWER_BOUNDS, _UPPER_BOUNDS = (-90, -90, 1, 0), (90, 90, 200, 3)
# A face has its full quality from this size and sharpness on, and none at these.
_FULL_SIZE_PX, _MIN_SIZE_PX, _FULL_SHARPNESS, _MIN_SHARPNESS = 64, 8, 1.55, 1.1
_TURNED_DEGREES = 40


def append_conditions(features: Floats, conditions: Floats | None) -> Floats:
    """Return vectors (frames, N + 4) from `features` (frames, N) and `conditions` (frames, 4), which may be unknown."""
    values = np.tile(_DEFAULTS, (len(features), 1)) if conditions is None else conditions
    return np.hstack([features, _STORAGE_SCALE * np.clip(values, _LOWER_BOUNDS, _UPPER_BOUNDS)], dtype=np.float32)


def get_conditions(vectors: Floats, feature_count: int) -> Floats:
    """Return the conditions (frames, 4) of `vectors`, or the defaults if these have only `feature_count` columns."""
    if vectors.shape[1] == feature_count:
        return np.tile(_DEFAULTS, (len(vectors), 1))
    return vectors[:, feature_count:].astype(np.float32) / _STORAGE_SCALE


def compute_factors(conditions: Floats) -> Floats:
    """Return (frames, 3): the loss of detail from 0 to 1, and the turn of the head from 0 to 1 with and without sign.

    The turn is quadratic in the yaw, because a slight turn hides little of the face.
    """
    yaw, _, size_px, sharpness = conditions.T
    blur = (_FULL_SHARPNESS - sharpness) / (_FULL_SHARPNESS - _MIN_SHARPNESS)
    smallness = np.log(_FULL_SIZE_PX / size_px.clip(_MIN_SIZE_PX)) / np.log(_FULL_SIZE_PX / _MIN_SIZE_PX)
    turn = np.minimum(np.square(yaw / _TURNED_DEGREES), 1)
    return np.stack([np.maximum(blur, smallness).clip(0, 1), np.sign(yaw) * turn, turn], axis=1, dtype=np.float32)
