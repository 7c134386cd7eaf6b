"""Edits of real footage that a tracker must survive. Each yields (RGB frame, who is visible in it).

An edit takes the frames of the target, later frames of the target (another shot), and the frames of another person.
"""

import enum
from collections import Counter
from dataclasses import replace

import cv2
import numpy as np

from depth_service.io.pyramid import ImagePyramid
from depth_service.io.video import open_video
from depth_service.pipelines.trackers import create_tracker
from testkit.clips import add_noise


class Visible(enum.Enum):
    TARGET = enum.auto()
    OTHER = enum.auto()  # or nobody
    AMBIGUOUS = enum.auto()  # not counted


def _scale_levels(frame, gain):
    return np.clip(frame * np.float32(gain), 0, 255).astype(np.uint8)


def _translate_frame(frame, x):
    return cv2.warpAffine(
        frame, np.array([(1, 0, x), (0, 1, 0.0)]), frame.shape[1::-1], borderMode=cv2.BORDER_REPLICATE
    )


def apply_fades(target, *_):
    for frame, phase in zip(target, np.linspace(0, 1.5 * np.pi, len(target)), strict=True):
        gain = abs(np.sin(phase))
        yield _scale_levels(frame, gain), Visible.TARGET if gain > 0.08 else Visible.AMBIGUOUS


def apply_light_changes(target, *_):
    side_light = np.linspace(0.3, 1.4, target[0].shape[1])[None, :, None]
    gains = [1, (1.25, 0.9, 0.5), side_light, (0.25, 0.3, 0.45), side_light[:, ::-1], 1.6]
    for index, frame in enumerate(target):
        yield _scale_levels(frame, gains[index * len(gains) // len(target)]), Visible.TARGET


def apply_motion_blur(target, *_):
    """The frame moves by up to a seventh of its width per frame, and the shutter is open for half of that time."""
    width = target[0].shape[1]
    for index, frame in enumerate(target):
        blur_px = 1 + int(width / 14 * abs(np.sin(index * 0.6)))
        yield cv2.blur(_translate_frame(frame, width / 4.2 * np.cos(index * 0.6)), (blur_px, 1)), Visible.TARGET


def add_moving_occluder(target, *_):
    height, width = target[0].shape[:2]
    for frame, x in zip(target, np.linspace(-1, 2, len(target)) * width, strict=True):
        covered = cv2.ellipse(frame.copy(), (int(x), height // 2), (width // 5, height), 0, 0, 360, (170, 125, 100), -1)
        yield covered, Visible.TARGET if abs(x - width / 2) > 0.36 * width else Visible.AMBIGUOUS


def insert_cutaway(target, later, other):
    count = len(target) // 3
    yield from ((frame, Visible.TARGET) for frame in target[:count])
    yield from ((frame, Visible.OTHER) for frame in other[:count])
    yield from ((_translate_frame(frame, -frame.shape[1] / 5), Visible.TARGET) for frame in later[-count:])


def fade_to_another_person(target, _, other):
    for index, gain in enumerate(np.linspace(-2, 2, len(target))):
        if gain < 0:
            yield _scale_levels(target[index], min(-gain, 1)), Visible.TARGET if gain < -0.08 else Visible.AMBIGUOUS
        else:
            yield _scale_levels(other[index], min(gain, 1)), Visible.OTHER


def dissolve_to_another_person(target, _, other):
    for first, second, weight in zip(target, other, np.linspace(-0.5, 1.7, len(target)).clip(0, 1), strict=True):
        visible = {0: Visible.TARGET, 1: Visible.OTHER}.get(weight, Visible.AMBIGUOUS)
        yield cv2.addWeighted(first, 1 - weight, second, weight, 0), visible


EDITS = (
    apply_fades,
    apply_light_changes,
    apply_motion_blur,
    add_moving_occluder,
    insert_cutaway,
    fade_to_another_person,
    dissolve_to_another_person,
)


def read_video_frames(path):
    return [frame.image.get_level(1)[0].copy() for frame in open_video(path.read_bytes(), 1000).frames]


def track_frames(pipeline, frames, *, use_embedding):
    """Return whether the tracker finds its person in each of the RGB `frames`."""
    tracker = create_tracker(pipeline if use_embedding else replace(pipeline, find_embedder=lambda: None), 0)
    return [tracker.track(ImagePyramid.from_pixels(pixels)) is not None for pixels in frames]


def count_tracked_frames(pipeline, labelled_frames, *, use_embedding):
    """Return a Counter of (who is visible, whether the tracker reports a face)."""
    frames, labels = zip(*labelled_frames, strict=True)
    found = track_frames(pipeline, add_noise(frames, 2), use_embedding=use_embedding)
    return Counter(zip(labels, found, strict=True))
