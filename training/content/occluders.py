"""Layers that occlude a face: masks, sunglasses, hands and other objects."""

import cv2
import numpy as np
from numpy.random import Generator

from rilievo.arrays import Floats
from training.content import canvas
from training.content.accessories import paint_frames, sample_lenses
from training.content.canvas import X_MM, Y_MM, Layer, blur_field, draw_curves, draw_oval, sample_noise

_MASK_COLOURS = np.array([(235, 235, 238), (150, 195, 228), (28, 28, 32), (140, 205, 195), (225, 180, 185)])


def paint_occluder(rng: Generator) -> Layer:
    """Return a layer with one random occluder, which may or may not cover the eyes, nose or mouth."""
    layer = Layer()
    painters = (_paint_mask, _paint_sunglasses, _paint_hand, _paint_object)
    painters[rng.choice(len(painters), p=(0.25, 0.18, 0.44, 0.13))](layer, rng)
    return layer


def _cast_shadow(layer: Layer, mask: Floats, rng: Generator) -> None:
    offset = rng.integers((-1, -3), (5, 4))
    layer.add_shadow(rng.uniform(0, 0.7) * np.roll(blur_field(mask, rng.uniform(0.8, 3)), offset, axis=(0, 1)))


def _compute_shading(height_px: Floats, rng: Generator) -> Floats:
    """Return the (H, W) brightness of a height map under a random light, relative to a flat surface."""
    down, right = np.gradient(height_px)
    light_x, light_y = rng.normal((0, 0.4), 0.4)
    cosine = (1 + light_x * right + light_y * down) / np.sqrt(1 + right**2 + down**2)
    return np.asarray(1 + rng.uniform(0.3, 0.9) * (cosine.clip(0) - 1))


def _sample_fabric(colour: Floats, rng: Generator) -> Floats:
    """Return (H, W, 3) `colour`, half of the time with stripes, checks, dots or an irregular print."""
    fabric = np.broadcast_to(colour, (*canvas.SHAPE, 3))
    for _ in range(rng.choice(3, p=(0.5, 0.3, 0.2))):
        point = (X_MM + 1j * Y_MM + 2 * sample_noise(rng, 6)) * np.exp(6.3j * rng.random()) / rng.uniform(0.8, 5)
        waves = np.sin(point.real), np.sin(point.imag)
        pattern = (waves[0], np.maximum(*waves), np.minimum(*waves), sample_noise(rng), sample_noise(rng))[
            rng.integers(5)
        ]
        weight = (4 * (pattern - rng.uniform(0, 0.7))).clip(0, rng.uniform(0.5, 1))
        fabric = fabric + weight[..., None] * (canvas.sample_colour(rng) - fabric)
    return fabric


def _paint_mask(layer: Layer, rng: Generator) -> None:
    """Paint a pleated or moulded mask or a scarf, which ends over the nose, under it or under the mouth."""
    top_mm = rng.uniform(*((10, 30), (-22, -8), (-62, -48))[rng.choice(3, p=(0.78, 0.16, 0.06))])
    across = np.sqrt((X_MM - rng.normal(0, 4)) ** 2 + 60)
    edge_mm = top_mm + 2 - rng.uniform(0, 0.6) * np.minimum(across, rng.uniform(20, 70)) + sample_noise(rng, 8)
    half_width_mm = rng.uniform(50, 95)
    mask = np.minimum(edge_mm - Y_MM, half_width_mm + 0.15 * Y_MM - across).clip(0, 1)
    colour = canvas.sample_colour(rng) if rng.random() < 0.35 else rng.choice(_MASK_COLOURS) * rng.uniform(0.75, 1.1)
    fabric = _sample_fabric(colour, rng) if rng.random() < 0.6 else colour
    bulge = np.exp(-np.square(across / rng.uniform(15, 60)) - np.square((Y_MM + rng.uniform(0, 25)) / 50))
    height_px = rng.uniform(3, 25) * bulge + rng.uniform(0, 1.2) * sample_noise(rng, 12)
    shading = _compute_shading(height_px, rng) * np.exp(rng.uniform(0, 0.12) * sample_noise(rng, 6))
    if rng.random() < 0.6:  # pleats or folds
        phase = (Y_MM + rng.normal(0, 0.004) * across**2 + rng.uniform(0, 3) * sample_noise(rng, 6)) / rng.uniform(
            11, 30
        )
        shading *= 1 - rng.uniform(0.05, 0.5) * blur_field(((phase + rng.random()) % 1) ** rng.uniform(1, 8), 0.6)
    if rng.random() < 0.3:  # a seam
        shading *= 1 - rng.uniform(-0.1, 0.3) * np.exp(7.75 - across)
    _cast_shadow(layer, mask, rng)
    straps = draw_curves([np.array([(45, top_mm - 18), (80, top_mm + rng.uniform(-5, 15))])], rng.uniform(2, 5))
    layer.paint(canvas.mirror_mask(straps), rng.choice((230, 25)))
    layer.paint(mask, fabric * shading[..., None], occludes=True)
    layer.paint(mask * canvas.draw_outline(mask, 2) * rng.uniform(0, 0.8), colour * rng.uniform(0.7, 1.4))
    if rng.random() < 0.2:  # a valve or a logo
        (x, y), (radius_x, radius_y) = rng.normal((0, -30), (25, 12)), rng.uniform(5, 17, 2)
        logo = draw_oval(x, y, radius_x, radius_y, rng.uniform(2, 6))
        layer.paint(mask * logo, _sample_fabric(canvas.sample_colour(rng), rng))


def _paint_sunglasses(layer: Layer, rng: Generator) -> None:
    lenses = sample_lenses(rng, 14)
    if rng.random() < 0.15:  # a visor, a blindfold or a censor bar
        lenses = draw_oval(0, rng.uniform(30, 38), rng.uniform(55, 90), rng.uniform(12, 26), rng.uniform(3, 12))
    is_mirrored = rng.random() < 0.25
    tint = canvas.sample_colour(rng) * (1 if is_mirrored else rng.uniform(0.03, 0.3))
    gain = np.exp(rng.uniform(0, 0.5) * sample_noise(rng, 20) - rng.uniform(0, 0.025) * (Y_MM - 34))
    _cast_shadow(layer, lenses, rng)
    layer.paint(lenses * min(rng.uniform(0.85, 1.1), 1), tint * gain[..., None], occludes=True)
    if rng.random() < 0.6:  # both lenses reflect the same scene
        reflection = (2 * sample_noise(rng, 24) - rng.uniform(0.5, 3.5)).clip(0, rng.uniform(0.1, 0.8))
        layer.paint(lenses * np.tile(reflection[:, :48], 2), canvas.sample_colour(rng))
    if rng.random() < 0.85:
        paint_frames(layer, lenses, rng)


def _paint_hand(layer: Layer, rng: Generator) -> None:
    """Paint one hand or two, open or as a fist, mostly over the mouth or the eyes."""
    centre = complex(
        *rng.normal(*(((0, -30), (14, 14)), ((0, 32), (14, 8)), ((0, -15), (45, 40)))[rng.integers(5) % 3])
    )
    direction, tone = np.exp(1j * rng.uniform(-0.4, np.pi + 0.4)), rng.lognormal(0, 0.18)
    poses = [(centre, direction)]
    # A palm, a hand in other light and another person's hand do not have the face's colour.
    own_colour = rng.uniform(80, 235) * np.power((1, 0.76, 0.68), rng.uniform(0.5, 1.4))
    own_weight = rng.uniform(0.4, 1) * (rng.random() < 0.45)
    defocus_px = rng.uniform(0.8, 2.5) if rng.random() < 0.35 else 0.1  # a hand moves, and is nearer to the lens
    if rng.random() < 0.2:
        poses = [
            (side * 33 + 1j * centre.imag, np.exp(1j * (np.pi / 2 + side * rng.uniform(0, 0.6)))) for side in (-1, 1)
        ]
    for centre, direction in poses:
        width_mm, length_mm, spread = rng.uniform(16, 24), rng.uniform(35, 95), 0.1 * rng.random() ** 2
        base = centre - direction * rng.uniform(-0.2, 0.7) * length_mm
        # The start, end and width of the back of the hand, the thumb and each finger.
        segments = [(base - 30 * direction, base - 130 * direction, 4.2 * width_mm)]
        thumb = direction * np.exp(1j * rng.choice((-1, 1)) * rng.uniform(0.5, 1.1))
        segments.append((base - 55 * direction, base - 55 * direction + 85 * thumb, 1.15 * width_mm))
        for rank, length in zip((-1.5, -0.5, 0.5, 1.5), length_mm * rng.uniform(0.78, 1.05, 4), strict=True):
            start = base + 1j * direction * rank * width_mm * 0.97
            segments.append((start - 15 * direction, start + length * direction * np.exp(1j * rank * spread), width_mm))
        heights = [_compute_capsule_height(*segment) for segment in segments]
        height_px = blur_field(np.max([0.4 * heights[0], *heights[1:]], axis=0), rng.uniform(0.4, 1.3))
        mask = (height_px - 0.5).clip(0, 1)
        creases = np.exp(-rng.uniform(0, 0.45) * (blur_field(height_px, 2) - height_px).clip(0))
        joints = np.cos(
            ((X_MM + 1j * Y_MM - base) / direction).real / rng.uniform(3.5, 5.5) + 0.5 * sample_noise(rng, 12)
        )
        texture = np.exp(rng.uniform(0, 0.08) * sample_noise(rng) - rng.uniform(0, 0.2) * joints.clip(0) ** 6)
        shading = tone * _compute_shading(height_px, rng) * creases * texture
        _cast_shadow(layer, mask * (rng.random() < 0.75), rng)
        shading, colour = blur_field(shading, defocus_px), rng.uniform(0, (18, 6, 10)) + own_weight * own_colour
        opacity = blur_field(mask, defocus_px / 2)
        layer.paint(opacity, colour * shading[..., None], 0.95 * (1 - own_weight) * shading, occludes=True)
        nails = draw_curves(
            [np.array([(p.real, p.imag) for p in (end - 8 * direction, end)]) for _, end, _ in segments[2:]], 9
        )
        layer.paint(
            nails * mask * rng.random() ** 2, canvas.sample_colour(rng) if rng.random() < 0.2 else (225, 185, 180)
        )


def _compute_capsule_height(start: complex, end: complex, width_mm: float) -> Floats:
    """Return the (H, W) height in pixels of a capsule around the segment from `start` to `end`, which are x + iy."""
    offsets = (X_MM + 1j * Y_MM - complex(start)) / complex(end - start)
    distance_mm = np.abs(offsets - offsets.real.clip(0, 1)) * abs(end - start)
    return np.asarray(np.sqrt((width_mm**2 / 4 - distance_mm**2).clip(0)) / 1.55, np.float32)


def _paint_object(layer: Layer, rng: Generator) -> None:
    """Paint a rounded or polygonal object, such as a cup, a phone, a microphone or a sticker."""
    (x, y), (radius_x, radius_y) = rng.normal((0, -15), (24, 32)), rng.uniform((12, 10), (80, 55))
    mask = draw_oval(x, y, radius_x, radius_y, rng.uniform(1.5, 10), rng.normal(0, 0.6))
    if rng.random() < 0.3:
        corners = ((x, y) + rng.uniform(-1.2, 1.2, (8, 2)) * (radius_x, radius_y)).astype(np.float32)
        mask = draw_curves([np.asarray(cv2.convexHull(corners))[:, 0]])
    shading = _compute_shading(rng.uniform(0, 25) * rng.random() * blur_field(mask, 5), rng)
    _cast_shadow(layer, mask * (rng.random() < 0.7), rng)
    if rng.random() < 0.25:
        layer.paint(mask, skin=rng.lognormal(0, 0.15) * shading, occludes=True)
    else:
        layer.paint(mask, _sample_fabric(canvas.sample_colour(rng), rng) * shading[..., None], occludes=True)
