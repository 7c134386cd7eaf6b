"""Reduces the blur, the shadow and the underexposure of a face crop, to which embedding networks are sensitive."""

import cv2
import numpy as np

from depth_service.embedding.crops import CROP_PX, FACE_WINDOW, FaceCrop
from rilievo.arrays import Floats, Pixels

_SKIN_WINDOW = np.s_[71:151, 61:131]  # the part of the crop that shows no background, even if the face is turned
# The deconvolution has its full strength at the first sharpness, and is off from the second.
_DEBLURRED_SHARPNESS_RANGE = 1.42, 1.55
# The variances in square pixels of the two Gaussian scales whose gradients are compared, and what Sobel's filter adds.
_FINE_VARIANCE, _COARSE_VARIANCE, _SOBEL_VARIANCE = 1.0, 9.0, 0.5
# The blur's variance in a sharp photo, after the deconvolution, and at most.
_SHARP_VARIANCE, _RESIDUAL_VARIANCE, _MAX_VARIANCE = 0.5, 1.0, 40.0
_NOISE_TO_SIGNAL_RATIO, _KERNEL_PX = 0.02, 31
_DIRECTIONS = np.array([(1, 0), (0.5**0.5, 0.5**0.5), (0, 1), (-(0.5**0.5), 0.5**0.5)], np.float32)
# The slope of the log brightness for each pixel: what a face's own features cause, and the removed part of the excess.
_NATURAL_SLOPE, _REMOVED_SLOPE_FRACTION = 0.004, 0.8
_BLACK_LEVEL, _MAX_SHADOW_EXTENT_PX = 8, 55
# A crop whose brightest skin is darker than this level is amplified. That amplifies its noise, which is then filtered.
_MIN_SKIN_LEVEL, _SKIN_QUANTILE = 170, 0.97
_NOISY_GAIN_RANGE, _NOISE_FILTER_PX = (2, 3), 1.3  # dark skin in good light needs a gain of up to 2


def restore_crop(crop: FaceCrop) -> Pixels:
    """Return the (CROP_PX, CROP_PX, 3) pixels of `crop`. Those of a sharp and evenly lit face are unchanged."""
    pixels = _correct_lighting(crop.pixels)
    strength = float(np.interp(crop.conditions.sharpness, _DEBLURRED_SHARPNESS_RANGE, (1, 0)))
    if not strength:
        return pixels
    kernel = _build_wiener_kernel(estimate_blur_covariance(pixels), strength)
    return np.asarray(cv2.filter2D(pixels, -1, kernel))


def estimate_blur_covariance(pixels: Pixels) -> Floats:
    """Return the (2, 2) covariance in square pixels of the Gaussian that approximates the blur of a crop.

    Across an edge with a blur of variance v, the mean fourth power of the gradient is proportional to v ** -1.5. Its
    ratio at two scales therefore gives v in each direction, whatever the contrast.
    """
    grey, moments = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY).astype(np.float32), []
    for variance in (_FINE_VARIANCE, _COARSE_VARIANCE):
        blurred = cv2.GaussianBlur(grey, (0, 0), variance**0.5)
        gradients = np.stack([cv2.Sobel(blurred, -1, *order)[FACE_WINDOW].ravel() for order in ((1, 0), (0, 1))])
        moments.append(np.square(np.square(_DIRECTIONS @ gradients)).mean(axis=1) + 1e-6)
    ratios = (moments[0] / moments[1]) ** (2 / 3)
    variances = (_COARSE_VARIANCE - ratios * _FINE_VARIANCE) / np.maximum(ratios - 1, 1e-3) - _SOBEL_VARIANCE
    horizontal, diagonal, vertical, antidiagonal = variances.clip(-1, _MAX_VARIANCE)
    mean = (horizontal + diagonal + vertical + antidiagonal) / 4
    difference, covariance = (horizontal - vertical) / 2, (diagonal - antidiagonal) / 2
    return np.array([(mean + difference, covariance), (covariance, mean - difference)])


def _build_wiener_kernel(covariance: Floats, strength: float) -> Floats:
    """Return the (_KERNEL_PX, _KERNEL_PX) filter that removes the fraction `strength` of a blur's `covariance`."""
    variances, axes = np.linalg.eigh(covariance)
    variances = strength * np.maximum(variances - _SHARP_VARIANCE, 0)
    frequencies = np.stack(np.meshgrid(*[np.fft.fftfreq(_KERNEL_PX)] * 2), axis=2)
    exponents = -2 * np.pi**2 * np.square(frequencies @ axes)
    blur = np.exp(exponents @ variances)
    residual = np.exp(exponents @ np.minimum(variances + strength * _SHARP_VARIANCE, _RESIDUAL_VARIANCE))
    response = residual * blur * (1 + _NOISE_TO_SIGNAL_RATIO) / (np.square(blur) + _NOISE_TO_SIGNAL_RATIO)
    return np.fft.fftshift(np.fft.ifft2(response).real).astype(np.float32)


def _correct_lighting(pixels: Pixels) -> Pixels:
    """Remove a strong brightness gradient across the face, and amplify a dark face."""
    grey = cv2.cvtColor(pixels[_SKIN_WINDOW], cv2.COLOR_RGB2GRAY)
    log_levels = np.log(grey + np.float32(_BLACK_LEVEL))
    profiles = log_levels.mean(axis=1), log_levels.mean(axis=0)
    slopes = np.array([_fit_slope(profile) for profile in profiles])
    slopes *= _REMOVED_SLOPE_FRACTION * (1 - _NATURAL_SLOPE / max(float(np.hypot(*slopes)), _NATURAL_SLOPE))
    centres = [(window.start + window.stop - 1) / 2 for window in _SKIN_WINDOW]
    offsets = (np.arange(CROP_PX) - np.array(centres)[:, None]).clip(-_MAX_SHADOW_EXTENT_PX, _MAX_SHADOW_EXTENT_PX)
    gains = np.outer(*np.exp(-slopes[:, None] * offsets).astype(np.float32))
    skin = (pixels[_SKIN_WINDOW][::2, ::2] * gains[_SKIN_WINDOW][::2, ::2, None]).ravel()
    level = max(float(np.partition(skin, rank := int(_SKIN_QUANTILE * skin.size))[rank]), 1)
    gain = max(level, _MIN_SKIN_LEVEL) / level
    corrected = cv2.multiply(pixels, cv2.merge([gains] * 3), scale=gain, dtype=cv2.CV_8U)
    sigma_px = float(np.interp(gain, _NOISY_GAIN_RANGE, (0, _NOISE_FILTER_PX)))
    return np.asarray(cv2.GaussianBlur(corrected, (0, 0), sigma_px) if sigma_px else corrected)


def _fit_slope(values: Floats) -> float:
    offsets = np.arange(len(values)) - (len(values) - 1) / 2
    return float(offsets @ values / (offsets @ offsets))
