"""The restoration of face crops, and the number of network passes for a video."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from depth_service.embedding.crops import FACE_WINDOW, crop_face
from depth_service.embedding.restoration import estimate_blur_covariance, restore_crop
from depth_service.pipelines.appearance_captures import AppearancePipeline
from depth_service.pipelines.gallery_captures import VideoCapture
from rilievo.schemas.faces import FitOptions
from testkit.clips import add_noise, encode_video
from testkit.engines import get_shared_engine
from testkit.fits import read_london_photos
from testkit.weights import install_embedding_weights


@pytest.fixture(scope="module")
def crop():
    capture = get_shared_engine().default.detect(read_london_photos(1, "front"), FitOptions(), count_faces=False)
    return crop_face(capture.observations[0].image, capture.observations[0].landmarks)


def measure_error(pixels, crop):
    """Compare with the crop under the slight blur that the deconvolution leaves."""
    return np.abs(pixels.astype(int) - cv2.GaussianBlur(crop.pixels, (0, 0), 1))[FACE_WINDOW].mean()


def test_sharp_and_evenly_lit_crop_is_unchanged(crop):
    assert np.array_equal(restore_crop(crop), crop.pixels)


@pytest.mark.parametrize("sigmas_px", [(3, 3), (3, 0.1), (0.1, 3)])
def test_blur_is_estimated_in_each_direction_and_reduced(crop, sigmas_px):
    blurred = cv2.GaussianBlur(crop.pixels, (0, 0), sigmaX=sigmas_px[0], sigmaY=sigmas_px[1])
    assert np.sqrt(np.diag(estimate_blur_covariance(blurred)).clip(0)) == pytest.approx(sigmas_px, abs=1.1)
    restored = restore_crop(replace(crop, pixels=blurred, conditions=replace(crop.conditions, sharpness=1.3)))
    assert measure_error(restored, crop) < 0.9 * measure_error(blurred, crop)


def test_shadow_is_reduced(crop):
    shaded = (crop.pixels * np.exp(-0.012 * np.arange(-50, 142).clip(0))[:, None]).astype(np.uint8)
    left, right = np.array_split(restore_crop(replace(crop, pixels=shaded))[FACE_WINDOW], 2, axis=1)
    assert right.mean() / left.mean() > 0.7  # it is 0.55 in `shaded`


@pytest.mark.parametrize("level", [0, 255])
def test_uniform_crop_stays_uniform(crop, level):
    uniform = replace(crop, pixels=np.full_like(crop.pixels, level), conditions=replace(crop.conditions, sharpness=1))
    assert np.all(restore_crop(uniform) == level)


def test_still_video_probe_needs_one_network_pass(crop):
    install_embedding_weights()
    engine, calls = get_shared_engine(), []
    embedder = engine.builtin_embedder.require()
    counting = replace(embedder, session=lambda inputs: calls.append(inputs) or embedder.session(inputs))
    video = encode_video(add_noise([cv2.resize(crop.pixels, (288, 288))] * 13))
    capture = VideoCapture(engine, [("", video)], FitOptions(), None)
    arrays = AppearancePipeline(engine.default, counting, is_probe=True).embed_video(capture)
    assert (len(calls), arrays["embeddings"].shape) == (1, (1, 128))
