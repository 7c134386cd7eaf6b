"""Composites winks, because the test data has none: one eye of a real blink is cloned onto a face with open eyes."""

from functools import cache

import cv2
import numpy as np

from depth_service.detection.detector import FaceDetector
from depth_service.io.pyramid import ImagePyramid
from depth_service.morphable_model.expression_model import EYE_CORNERS
from testkit.engines import get_shared_engine
from testkit.requirements import get_shared_path
from testkit.tracking_clips import read_video_frames

BLINK_FRAME_INDICES = {"bbaf2n": 43, "brbk7n": 22, "lbax4n": 28}  # by GRID clip


@cache
def load_clip_frames(name):
    return read_video_frames(get_shared_path(f"data/videos/grid/{name}.mpg"))


def detect_eye_corners(pixels):
    """Return the (2, 2, 2) corners of the subject's left and right eye, in pixels."""
    pipeline = get_shared_engine().default
    detector = FaceDetector(pipeline.sessions, pipeline.pack.landmarks, single_pass=True)
    return detector.detect(ImagePyramid.from_pixels(pixels))[0].points[EYE_CORNERS, :2]


def compose_wink(pixels, side, clip_name):
    """Return the RGB `pixels` with the eye `side` (0 for the subject's left) of the blink in the clip `clip_name`."""
    blink = load_clip_frames(clip_name)[BLINK_FRAME_INDICES[clip_name]]
    corners = detect_eye_corners(pixels)
    matrix = cv2.estimateAffinePartial2D(detect_eye_corners(blink).reshape(4, 2), corners.reshape(4, 2))[0]
    source = cv2.warpAffine(blink, matrix, pixels.shape[1::-1], flags=cv2.INTER_CUBIC)
    x, y = corners[side, 1] - corners[side, 0]
    ellipse = (
        tuple(corners[side].mean(axis=0)),
        tuple(np.hypot(x, y) * np.array([1.7, 1.1])),
        np.degrees(np.arctan2(y, x)),
    )
    mask = cv2.ellipse(np.zeros(pixels.shape[:2], np.uint8), ellipse, 255, cv2.FILLED)
    left, top, width, height = cv2.boundingRect(mask)
    return cv2.seamlessClone(source, pixels, mask, (left + width // 2, top + height // 2), cv2.NORMAL_CLONE)
