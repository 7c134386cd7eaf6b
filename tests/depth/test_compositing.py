"""The texture's planes, and its JPEG, which is joined from bands."""

import cv2
import numpy as np
import pytest
from simplejpeg import decode_jpeg, encode_jpeg

from depth_service.texture.compositing import Term, composite_jpeg, encode_in_bands
from depth_service.texture.maps import LEVEL_OFFSET, MAP_SIZE_PX, to_log_colours
from depth_service.texture.planes import sample_planes


def create_smooth_image(rng, size):
    return cv2.resize(rng.integers(0, 256, (16, 16, 3), np.uint8), (size, size))


def encode_pixels(pixels):
    return encode_jpeg(np.ascontiguousarray(pixels), 92, colorsubsampling="420")


@pytest.mark.parametrize("shape", [(1, 1), (1, 40), (90, 70)])
def test_planes_equal_bilinear_samples_also_outside_the_image(shape):
    rng = np.random.default_rng(0)
    pixels = rng.integers(0, 256, (*shape, 3), np.uint8)
    coordinates = rng.uniform(-20, 110, (2, 16, 16)).astype(np.float32)
    planes = sample_planes(pixels, coordinates, 32)
    for plane, channel in zip(planes, (0, 2, 1), strict=True):
        x, y = (cv2.resize(axis, plane.shape) for axis in coordinates)
        source = cv2.cvtColor(pixels, cv2.COLOR_RGB2YCrCb)[..., channel].astype(np.float32)
        assert np.abs(plane - cv2.remap(source, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)).max() < 0.6


@pytest.mark.parametrize("size", [100, 300, 2048])
def test_bands_decode_like_one_jpeg(size):
    pixels = create_smooth_image(np.random.default_rng(0), size)
    jpeg = encode_in_bands(lambda top, bottom: encode_pixels(pixels[top:bottom]), size)
    np.testing.assert_array_equal(decode_jpeg(jpeg, strict=True), decode_jpeg(encode_pixels(pixels)))


@pytest.mark.parametrize("size", [512, 1024])
def test_composite_is_the_weighted_sum_with_a_gain_for_each_colour(size):
    rng = np.random.default_rng(0)
    pixels, weights = create_smooth_image(rng, size), create_smooth_image(rng, MAP_SIZE_PX) / np.float32(255)
    coordinates = (np.indices((256, 256), np.float32)[::-1] + 0.5) * size / 256 - 0.5
    planes = sample_planes(pixels, coordinates, size)
    colours = to_log_colours(cv2.resize(pixels, (MAP_SIZE_PX, MAP_SIZE_PX)))
    gain = weights.transpose(2, 0, 1)
    terms = [Term(planes, colours, gain / 2), Term(planes, colours, (1 - gain) / 2, is_mirrored=True)]
    jpeg = composite_jpeg(terms, np.full_like(gain, 40))

    weights = cv2.resize(weights, (size, size))
    total = (weights * pixels + (1 - weights) * pixels[:, ::-1] + LEVEL_OFFSET) / 2 + 40 - LEVEL_OFFSET
    jpeg_error = np.abs(decode_jpeg(encode_pixels(np.rint(total).astype(np.uint8))) - total).mean()
    assert np.abs(decode_jpeg(jpeg, strict=True) - total).mean() < 1.1 * jpeg_error
