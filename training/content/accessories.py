"""Layers that change a face without occluding it: facial hair, clear glasses, wrinkles, make-up, hair and shadows."""

import numpy as np
from numpy.random import Generator

from rilievo.arrays import Floats
from training.content import canvas
from training.content.canvas import (
    EYE_X_MM,
    EYE_Y_MM,
    MOUTH_Y_MM,
    X_MM,
    Y_MM,
    Layer,
    blur_field,
    build_arc,
    draw_curves,
    draw_oval,
    mirror_mask,
    sample_noise,
)


def paint_accessory(rng: Generator) -> Layer:
    """Return a layer with one random accessory."""
    layer = Layer()
    painters = (_paint_beard, _paint_clear_glasses, _paint_wrinkles, _paint_shadow, _paint_dark_skin) * 2
    painters += (_paint_closed_eyes, _paint_make_up, _paint_hair, _paint_highlights)  # type: ignore[assignment]
    painters[rng.integers(len(painters))](layer, rng)
    return layer


def sample_lenses(rng: Generator, min_height_mm: float) -> Floats:
    """Return the (H, W) mask of two lenses whose half-height is at least `min_height_mm`."""
    half_width, half_height, power = rng.uniform((22, min_height_mm, 2), (33, 25, 6))
    y_mm = EYE_Y_MM - rng.uniform(-0.1, 0.4) * half_height
    return mirror_mask(
        draw_oval(half_width + rng.uniform(4, 9), y_mm, half_width, half_height, power, rng.normal(0, 0.12))
    )


def paint_frames(layer: Layer, lenses: Floats, rng: Generator) -> None:
    """Paint the rims, bridge and arms around `lenses`, and their shadow."""
    width_px, y_mm = 0.35 + 1.5 * rng.random() ** 2, EYE_Y_MM + rng.uniform(2, 10)
    rims = canvas.draw_outline(lenses, width_px) * ((30 if rng.random() < 0.2 else -99) < Y_MM)
    frames = np.maximum(rims, draw_curves([build_arc(0, y_mm - 2, 90, 2)], 2 * width_px) * (1 - lenses))
    layer.add_shadow(rng.uniform(0, 0.5) * np.roll(blur_field(frames, 1.2), rng.integers(1, 6), axis=0))
    colour = canvas.sample_colour(rng) * rng.choice((0.15, 1))
    layer.paint(frames * rng.uniform(0.7, 1), colour * np.exp(0.3 * sample_noise(rng))[..., None])


def _paint_clear_glasses(layer: Layer, rng: Generator) -> None:
    lenses = sample_lenses(rng, 11)
    layer.paint(lenses * 0.4 * rng.random() ** 2, canvas.sample_colour(rng))
    if rng.random() < 0.5:
        glare = (2 * sample_noise(rng, 20) - rng.uniform(1, 4)).clip(0, rng.uniform(0.3, 0.9))
        layer.paint(lenses * glare, rng.uniform(190, 255, 3))
    paint_frames(layer, lenses, rng)


def _paint_beard(layer: Layer, rng: Generator) -> None:
    """Paint a moustache, a goatee or a full beard. At least the lower lip remains visible."""
    extent = draw_curves([build_arc(0, -30, rng.uniform(20, 32), rng.uniform(6, 11))], rng.uniform(6, 14))
    if (style := rng.random()) < 0.5:
        extent = np.maximum(extent, rng.uniform(-38, -22) + rng.uniform(0.1, 0.7) * (np.abs(X_MM) - 20) > Y_MM)
    elif style < 0.8:
        extent = np.maximum(extent, draw_oval(0, -60, rng.uniform(20, 38), rng.uniform(20, 40), 3))
    lips = draw_oval(0, rng.uniform(-39, -35), rng.uniform(18, 28), rng.uniform(5, 10))
    strands = canvas.sample_strands(rng, rng.uniform(0, 60))
    opacity = (blur_field(extent, rng.uniform(0.8, 4)) * (1 + 0.15 * strands) * rng.uniform(0.5, 1.3)).clip(0, 1)
    gain = np.exp(rng.uniform(0.05, 0.3) * strands + rng.uniform(0, 0.4) * sample_noise(rng, 8))
    layer.paint(opacity * (1 - blur_field(lips, 0.8)), canvas.sample_hair_colour(rng) * gain[..., None])


def _paint_wrinkles(layer: Layer, rng: Generator) -> None:
    forehead = [build_arc(0, y, rng.uniform(25, 50), rng.normal(1, 2)) for y in rng.uniform(58, 84, 3)]
    bags = [build_arc(33, 28 - 4 * index, 15, -rng.uniform(3, 8)) for index in range(rng.integers(1, 4))]
    corners = [np.array([(47, 34), (62, y)]) for y in rng.uniform(20, 44, 3)]
    folds = [np.array([(18, 2), (28, -14), (33, -32), (32, -58)]) + rng.normal(0, 2, (4, 2)) + (x, 0) for x in (0, 11)]
    for curves in (forehead, bags, corners, folds):
        lines = blur_field(mirror_mask(draw_curves(curves, rng.uniform(1, 3))), rng.uniform(0.5, 1.5))
        layer.add_shadow(lines * rng.uniform(0, 0.7) * (1 + 0.4 * sample_noise(rng)))
    layer.add_shadow(rng.uniform(0, 0.08) * (1 + sample_noise(rng, 90)))


def _paint_shadow(layer: Layer, rng: Generator) -> None:
    """Paint the shadow of a light from above, from one side, or through foliage."""
    if (style := rng.random()) < 0.35:
        sockets = mirror_mask(draw_oval(EYE_X_MM, EYE_Y_MM + 2, *rng.uniform((18, 9), (26, 16))))
        shadow = np.maximum(sockets, draw_oval(rng.normal(0, 6), -14, 17, rng.uniform(4, 12)))
    elif style < 0.8:
        angle = rng.normal(0, 0.3) + rng.integers(4) * np.pi / 2
        shadow = np.cos(angle) * X_MM + np.sin(angle) * Y_MM + 7 * sample_noise(rng, 8) > rng.uniform(-10, 30)
    else:
        shadow = sample_noise(rng, 8) > 0
    layer.add_shadow(blur_field(shadow, rng.uniform(1.2, 5)) * rng.uniform(0.2, 0.7))


def _paint_dark_skin(layer: Layer, rng: Generator) -> None:
    """Darken the skin but not the eyes or the teeth. Few of the photographed people have dark skin."""
    features = mirror_mask(draw_oval(EYE_X_MM, EYE_Y_MM, 12, 4)) + draw_oval(0, MOUTH_Y_MM + 2, 20, 4)
    layer.paint(rng.uniform(0.3, 0.7) * (1 - blur_field(features, 1)), rng.uniform((25, 10, 5), (60, 28, 28)))
    if rng.random() < 0.6:
        (_paint_highlights, _paint_make_up, _paint_hair)[rng.integers(3)](layer, rng)


def _paint_highlights(layer: Layer, rng: Generator) -> None:
    spots = draw_oval(rng.normal(0, 12), 68, 25, 12) + draw_oval(rng.normal(0, 3), 12, 4, 18)
    spots += mirror_mask(draw_oval(40, 8, 13, 9))
    layer.paint(
        (blur_field(spots, rng.uniform(1.5, 4)) * rng.uniform(0.3, 0.8) * (1 + 0.3 * sample_noise(rng))).clip(0, 1), 250
    )


def _paint_closed_eyes(layer: Layer, rng: Generator) -> None:
    lids = blur_field(mirror_mask(draw_oval(EYE_X_MM, EYE_Y_MM, 18, 9)), 1.2)
    layer.paint(lids, skin=rng.uniform(0.65, 1) * (1 + 0.012 * (Y_MM - EYE_Y_MM)))
    lashes = draw_curves([build_arc(EYE_X_MM, rng.uniform(30, 35), 14, rng.uniform(-5, 1))], rng.uniform(1, 3.5))
    layer.add_shadow(blur_field(mirror_mask(lashes), 0.6) * rng.uniform(0.4, 0.95))


def _paint_make_up(layer: Layer, rng: Generator) -> None:
    lips = blur_field(draw_oval(0, MOUTH_Y_MM, 25, rng.uniform(8, 11), 1.5), 0.6)
    layer.paint(lips * rng.uniform(0.2, 0.7), rng.uniform((110, 0, 15), (220, 50, 80)))
    lids = blur_field(mirror_mask(draw_oval(EYE_X_MM + 2, EYE_Y_MM + 7, 17, 5)), 1.5)
    layer.paint(lids * rng.uniform(0, 0.7), 0.5 * canvas.sample_colour(rng))
    liner = draw_curves([build_arc(EYE_X_MM + 1, EYE_Y_MM, 16, 5, 0.08)], rng.uniform(1, 2.5))
    layer.add_shadow(mirror_mask(liner) * rng.random())
    layer.paint(blur_field(mirror_mask(draw_oval(45, 0, 14, 12)), 5) * rng.uniform(0, 0.3), (220, 90, 100))


def _paint_hair(layer: Layer, rng: Generator) -> None:
    """Paint hair, a hat or a headscarf over the forehead and the sides of the face."""
    strands, is_hair = canvas.sample_strands(rng, 130), rng.random() < 0.6
    top_mm, half_width_mm = rng.uniform((44, 52), (70, 90))
    radius = np.maximum((Y_MM + rng.normal(0, 0.1) * X_MM) / top_mm, np.abs(X_MM + 0.1 * Y_MM) / half_width_mm)
    texture = strands if is_hair else sample_noise(rng)
    colour = (canvas.sample_hair_colour if is_hair else canvas.sample_colour)(rng) * np.exp(0.2 * texture)[..., None]
    layer.paint((20 * (radius - 1) + is_hair * strands).clip(0, 1), colour)
