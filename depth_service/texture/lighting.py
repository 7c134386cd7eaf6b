"""Separates a layer into the person's appearance, by the texture prior, and the photo's shading."""

import math
from typing import Any, NamedTuple

import cv2
import numpy as np
from numba import njit
from numba.extending import register_jitable

from depth_service.fitting.charts import UvChart
from depth_service.morphable_model.texture_prior import TexturePrior
from depth_service.texture.layers import Layer
from depth_service.texture.maps import compute_ramp, extrapolate_map
from rilievo.arrays import Floats

# The fit uses every third pixel of a map, which suffices for so few coefficients.
_STRIDE = 3
_COMPONENT_RIDGE, _SHADING_RIDGE, _OUTLIER_LOG_LEVEL = 0.25, 0.5, 0.15
_MAX_SHADING, _MAX_SATURATION, _CHROMA_FRACTION = 0.7, 1.2, 0.5
# The fraction of the shading that is removed. The mirror image of a turned photo's shading would be wrong, whereas a
# frontal photo keeps most of its own, except where the surface turns away and would look too dark from the side.
_TURNED_FRACTION, _TURNED_SINE_RANGE = 0.75, (0.15, 0.5)
_OBLIQUE_FRACTION, _OBLIQUE_COSINE_RANGE = 0.55, (1.1, 0.6)
# In log levels: near a contour, a texel that differs this much from the skin further inside shows something else.
_OUTLIER_LUMINANCE, _OUTLIER_CHROMA = 0.25, 0.07


class Relighting(NamedTuple):
    """The analysis of one layer, as maps in log colours. N is `MAP_SIZE_PX`."""

    correction: Floats  # (3, N, N) to add to the layer's colours, to remove shading
    expected: Floats  # (3, N, N) the prior's estimate of the corrected colours, also where the photo does not show them
    confidence: Floats  # (N, N) the layer's, without the texels that show the background or the nose


def relight_layer(
    layer: Layer, prior: TexturePrior, chart: UvChart, validity: Floats, may_be_hair: Floats
) -> Relighting:
    """Fit the prior and second-order spherical harmonics to `layer`, weighted by the (N, N) `validity`.

    Dark texels within the (N, N) mask `may_be_hair` are not taken for the background.
    """
    weights = layer.confidence * validity * chart.is_inside
    normals = chart.interpolate(layer.normals.T)
    harmonics = np.array(_evaluate_harmonics(*_sample_map(normals)))
    fit_weights = _sample_map(weights) * (0.1 + 0.9 * _sample_map(layer.clearance)) + np.float32(1e-9)
    expected, light = _fit_appearance(prior, harmonics, _sample_map(layer.colours), fit_weights)
    # The shading is 0 on the skin that faces both forward and the camera, which so keeps its colour.
    facing_weights = fit_weights * np.square(np.square(harmonics[2] * _sample_map(layer.cosines))) + np.float32(1e-12)
    exposure = light @ (harmonics @ facing_weights) / facing_weights.sum()
    shading = _compute_shading(normals, light, exposure)
    expected += exposure[:, None, None]

    is_outlier = _detect_outliers(layer.colours - expected - shading, weights * layer.clearance, may_be_hair)
    turn = compute_ramp(np.array(math.hypot(*layer.camera_direction[:2] * (1, 0.5))), *_TURNED_SINE_RANGE)
    obliqueness = compute_ramp(layer.cosines, *_OBLIQUE_COSINE_RANGE)
    correction = -np.maximum(_TURNED_FRACTION * turn, _OBLIQUE_FRACTION * obliqueness) * shading
    return Relighting(correction, expected, layer.confidence * (1 - (1 - layer.clearance) * is_outlier))


@register_jitable
def _evaluate_harmonics(x: Any, y: Any, z: Any) -> tuple[Any, ...]:
    """Return the eight non-constant spherical harmonics of a unit normal, whose components are scalars or arrays."""
    return x, y, z, x * x - y * y, z * z, x * y, x * z, y * z


@njit(cache=True, nogil=True, fastmath=True)
def _compute_shading(normals: Floats, light: Floats, exposure: Floats) -> Floats:
    """Return the clipped shading of a map of `normals` under the (3, 8) `light`, minus the (3,) `exposure`."""
    vectors, limit = normals.reshape(3, -1), np.float32(_MAX_SHADING)
    shading = np.empty_like(vectors)
    for channel in range(3):
        for pixel in range(vectors.shape[1]):
            harmonics = _evaluate_harmonics(vectors[0, pixel], vectors[1, pixel], vectors[2, pixel])
            total = -exposure[channel]
            for index in range(len(harmonics)):
                total += light[channel, index] * harmonics[index]
            shading[channel, pixel] = min(max(total, -limit), limit)
    return shading.reshape(normals.shape)


def _sample_map(values: Floats) -> Floats:
    """Return (..., M) evenly spaced pixels of a (..., N, N) map."""
    return values[..., ::_STRIDE, ::_STRIDE].reshape(*values.shape[:-2], -1)


def _fit_appearance(prior: TexturePrior, harmonics: Floats, colours: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """Fit (3, M) `colours` robustly. Return the prior's (3, N, N) estimate, and the (3, H) coefficients of the light.

    The prior's chroma is scaled by the photo's saturation, which is 0 for a grey photo.
    """
    mean_luminance, luminance = prior.mean_luminance, colours.mean(axis=0)
    lighting = np.concatenate([np.ones_like(weights)[None], harmonics])
    basis, count = np.concatenate([lighting, _sample_map(prior.components)]), len(lighting)
    ridge = np.diag(np.repeat((0, _SHADING_RIDGE, _COMPONENT_RIDGE), (1, len(harmonics), len(prior.components))))
    target, robust_weights = luminance - _sample_map(mean_luminance), weights
    for _ in range(2):
        weighted = basis * robust_weights
        coefficients = np.linalg.solve(weighted @ basis.T + ridge, weighted @ target).astype(np.float32)
        robust_weights = weights / (1 + np.square((target - coefficients @ basis) / _OUTLIER_LOG_LEVEL))

    # Shadows on skin are redder, and lights have colours, so the chroma has its own coefficients of light.
    mean_chroma, weighted = prior.mean_chroma, lighting * robust_weights
    chromas = np.concatenate([colours - luminance, _sample_map(mean_chroma)])
    fits = np.linalg.solve(weighted @ lighting.T + ridge[:count, :count], weighted @ chromas.T).T.astype(np.float32)
    observed, pattern = np.split(chromas - fits @ lighting, 2)
    covariance, variance = (float(((pattern * values) @ robust_weights).sum()) for values in (observed, pattern))
    saturation = min(max(covariance / (variance + 1e-9), 0), _MAX_SATURATION)
    light = fits[:3] - saturation * fits[3:]
    expected = saturation * mean_chroma + (mean_luminance + np.tensordot(coefficients[count:], prior.components, 1))
    # The rest of the chroma that follows the normals is the skin's own, so it is centred and left to the residuals.
    constant = light[:, 0] + (1 - _CHROMA_FRACTION) * light[:, 1:] @ (harmonics @ weights) / weights.sum()
    expected += (coefficients[0] + constant)[:, None, None]
    return expected, np.ascontiguousarray(coefficients[1:count] + _CHROMA_FRACTION * light[:, 1:])


def _detect_outliers(residuals: Floats, weights: Floats, may_be_hair: Floats) -> Floats:
    """Return (N, N) values from 0 to 1: how much the (3, N, N) `residuals` differ from those with `weights` nearby."""
    scores = _score_differences(residuals - extrapolate_map(residuals, weights, 32), may_be_hair)
    return np.asarray(cv2.blur(cv2.dilate(compute_ramp(scores, 0.5, 2), np.ones((3, 3))), (3, 3)))


@njit(cache=True, nogil=True, fastmath=True)
def _score_differences(differences: Floats, may_be_hair: Floats) -> Floats:
    """Return the (N, N) squared distances of (3, N, N) log colour `differences`, in units of the outlier thresholds."""
    scores = np.empty_like(may_be_hair)
    for y in range(len(scores)):
        for x in range(len(scores)):
            red, green, blue = differences[0, y, x], differences[1, y, x], differences[2, y, x]
            luminance = (red + green + blue) / 3
            chroma_squared = (red - luminance) ** 2 + (green - luminance) ** 2 + (blue - luminance) ** 2
            score = luminance**2 / _OUTLIER_LUMINANCE**2 + chroma_squared / _OUTLIER_CHROMA**2
            scores[y, x] = score * (1 - may_be_hair[y, x] * (luminance < 0))
    return scores
