"""Faces on `PRIOR_GRID` that are not human: cartoons, dolls, animals, and drawings made from photos."""

import cv2
import numpy as np
from numpy.random import Generator

from rilievo.arrays import Floats, Pixels
from training.content import canvas
from training.content.animal_photos import HalfFace, compose_animal_face
from training.content.canvas import (
    COLOUR,
    EYE_X_MM,
    EYE_Y_MM,
    MOUTH_Y_MM,
    SHAPE,
    X_MM,
    Y_MM,
    Layer,
    blur_field,
    build_arc,
    draw_curves,
    draw_outline,
    draw_oval,
    mirror_mask,
    sample_noise,
)

_FULL = np.ones(SHAPE, np.float32)
_LIGHT_SKIN, _DARK_SKIN = np.array([255, 222, 195]), np.array([110, 62, 35])


def paint_non_human_face(photo: Pixels, animals: list[HalfFace], rng: Generator) -> Pixels:
    """Return a random (H, W, 3) face that is not human. Some are drawings of the human face `photo`."""
    layer, kind = Layer(), rng.random()
    if kind < 0.12:
        return _stylize_photo(photo, rng)
    if kind < 0.52:
        (_paint_cartoon if kind < 0.38 else _paint_animal)(layer, rng)
    else:
        layer.paint(_FULL, compose_animal_face(animals, rng))
        if kind > 0.82:
            _paint_primate(layer, rng)
    image = np.moveaxis(layer.to_bytes()[COLOUR], 0, 2).copy()
    # The landmarks of such a face are inaccurate, so its features are displaced on the grid.
    flow = rng.uniform(0, 3) * np.array([sample_noise(rng, 4), sample_noise(rng, 4)]) + np.indices(SHAPE)
    rows, columns = flow.astype(np.float32)
    return np.asarray(cv2.remap(image, columns, rows, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE), np.uint8)


def _paint_eyes(layer: Layer, opening: Floats, sclera: Floats, iris_mm: float, ink_px: float, rng: Generator) -> None:
    """Paint both eyes inside the mask `opening`, with an iris of radius `iris_mm` and an outline of `ink_px`."""
    gaze_mm, y_mm = rng.normal((0, EYE_Y_MM), 1.5)

    def draw_discs(radius_x: float, radius_y: float, offset: float = 0) -> Floats:
        left, right = (
            draw_oval(x + gaze_mm + offset, y_mm + offset, radius_x, radius_y) for x in (-EYE_X_MM, EYE_X_MM)
        )
        return opening * (left + right)

    layer.paint(opening, sclera)
    layer.paint(draw_discs(iris_mm, iris_mm), canvas.sample_colour(rng) * rng.choice((0.2, 0.8)))
    layer.paint(draw_discs(iris_mm * rng.uniform(0.2, 0.7), iris_mm * rng.uniform(0.5, 0.8)), 10)
    layer.paint(draw_discs(0.25 * iris_mm, 0.25 * iris_mm, 0.3 * iris_mm) * (rng.random() < 0.7), 250)
    layer.add_shadow(draw_outline(opening, ink_px) * rng.uniform(0.6, 1))


def _paint_cartoon(layer: Layer, rng: Generator) -> None:
    """Paint a face with flat colours and ink lines or, like a doll or an animated film, with smooth shading."""
    skin = (_LIGHT_SKIN + rng.random() ** 2 * (_DARK_SKIN - _LIGHT_SKIN)) * rng.uniform(0.9, 1.05, 3)
    skin = (skin, skin, skin, canvas.sample_colour(rng), np.full(3, 250), np.array([250, 205, 40]))[rng.integers(6)]
    is_doll, ink_mm = rng.random() < 0.3, rng.uniform(1, 4.5)
    ink = skin * rng.uniform(0, 0.6) * rng.integers(2)
    layer.paint(_FULL, skin)
    if is_doll:
        layer.add_shadow(rng.uniform(0.05, 0.4) * (np.square(X_MM - rng.normal(0, 20)) + np.square(Y_MM - 15)) / 80**2)
        layer.add_shadow(
            rng.uniform(0.1, 0.4) * blur_field(draw_oval(rng.normal(0, 3), -7, rng.uniform(7, 16), 4), 1.5)
        )
        layer.paint(rng.uniform(0, 0.6) * blur_field(draw_oval(0, 4, 5, 5), 1.5), 250)
    else:
        cel_shadow = np.abs(X_MM + rng.normal(0, 15)) - 0.2 * Y_MM + 8 * sample_noise(rng, 5) > rng.uniform(45, 100)
        layer.add_shadow(rng.uniform(0, 0.35) * cel_shadow)
        hook = np.array([(-3, rng.uniform(5, 35)), (rng.uniform(-16, -4), -3), (rng.uniform(-3, 8), -9)])
        noses = hook, build_arc(0, -4, rng.uniform(3, 16), rng.uniform(-7, 7))
        layer.paint(draw_curves([noses[rng.integers(2)]], ink_mm) * (rng.random() < 0.85), ink)
    layer.paint(
        blur_field(mirror_mask(draw_oval(45, -5, 14, 11)), rng.uniform(0.3, 5)) * rng.random() ** 3, (240, 110, 120)
    )
    radius_x, radius_y = rng.uniform((15, 10) if is_doll else (6, 4), (24, 22))
    opening = mirror_mask(draw_oval(EYE_X_MM, EYE_Y_MM, radius_x, radius_y, rng.uniform(1.4, 3), rng.normal(0, 0.15)))
    iris_mm = rng.uniform(0.7 if is_doll else 0.35, 1.1) * min(radius_x, 1.2 * radius_y)
    _paint_eyes(layer, opening, np.full(3, rng.uniform(215, 255)), iris_mm, 0.2 + ink_mm / 4, rng)
    brow = build_arc(32, EYE_Y_MM + radius_y + rng.uniform(3, 14), rng.uniform(8, 20), *rng.normal((3, 0), (2, 0.15)))
    layer.paint(mirror_mask(draw_curves([brow], rng.uniform(1, 7))) * (rng.random() < 0.8), ink)
    half_width, smile_mm, gap_mm = rng.uniform(10, 38), rng.normal(-5, 5), 14 * rng.random() ** 2
    upper, lower = (build_arc(0, MOUTH_Y_MM + 3, half_width, smile_mm + gap) for gap in (gap_mm / 2, -gap_mm))
    if is_doll or rng.random() < 0.35:
        lips = draw_oval(0, MOUTH_Y_MM + 3 + 0.7 * smile_mm, half_width, rng.uniform(5, 11), 1.5)
        layer.paint(lips, rng.uniform((150, 10, 20), (250, 110, 120)))
    layer.paint(
        draw_curves([np.r_[upper, lower[::-1]]]), ((250, 250, 250), (120, 20, 25), (15, 10, 10))[rng.integers(3)]
    )
    layer.paint(draw_curves([upper, lower], 1 if is_doll else ink_mm), ink)
    head = draw_oval(rng.normal(0, 6), rng.normal(5, 8), *rng.uniform((60, 75, 1.8), (95, 110, 3)))
    layer.paint(1 - head, canvas.sample_colour(rng) if rng.random() < 0.6 else 255)
    hair = (Y_MM + 0.1 * np.abs(X_MM) + rng.uniform(0, 10) * sample_noise(rng, 12)[:1] - rng.uniform(52, 110)).clip(
        0, 1
    )
    layer.paint(hair, canvas.sample_hair_colour(rng))
    layer.paint(draw_outline(head * (1 - hair), ink_mm / 3) * (not is_doll), ink)


def _paint_animal(layer: Layer, rng: Generator) -> None:
    """Paint a mammal's face: fur with markings, round eyes, and a muzzle with a nose."""
    coat, markings = canvas.sample_hair_colour(rng), canvas.sample_hair_colour(rng)
    strands = canvas.sample_strands(rng, rng.uniform(-5, 30))
    fur = np.exp(rng.uniform(0.03, 0.25) * strands + rng.uniform(0, 0.25) * sample_noise(rng, 10))[..., None]
    layer.paint(_FULL, coat * fur)
    stripes = sample_noise(rng, 25)
    layer.paint((stripes + stripes[:, ::-1] + 0.4 * strands - rng.uniform(0, 2.5)).clip(0, 1), markings * fur)
    nose_y, nose_x_radius, nose_y_radius = rng.uniform((-22, 8, 5), (5, 24, 16))
    muzzle = blur_field(draw_oval(0, nose_y - 15, *rng.uniform((22, 18), (50, 45))), rng.uniform(1.5, 5))
    layer.add_shadow(rng.uniform(0, 0.6) * draw_outline(muzzle, 2))
    layer.paint((muzzle * (1 + 0.2 * strands)).clip(0, 1) * rng.random(), canvas.sample_hair_colour(rng) * fur**0.5)
    radius_x, radius_y = rng.uniform(6, 17) * rng.uniform((1, 0.6), (1, 1))
    patches = blur_field(mirror_mask(draw_oval(EYE_X_MM, EYE_Y_MM, radius_x + rng.uniform(2, 12), radius_y + 6)), 2)
    layer.paint(patches * rng.random(), markings * rng.uniform(0.1, 1) * fur)
    opening = mirror_mask(draw_oval(EYE_X_MM, EYE_Y_MM, radius_x, radius_y, 1.8, rng.normal(0.1, 0.25)))
    _paint_eyes(layer, opening, np.array([170, 140, 60]) * rng.random(), rng.uniform(0.6, 1) * radius_x, 0.7, rng)
    nose = blur_field(draw_oval(0, nose_y, nose_x_radius, nose_y_radius, rng.uniform(1.2, 3)), rng.uniform(0.5, 1.5))
    nose_colour = (np.full(3, 30), np.full(3, 30), np.array([205, 135, 130]), 0.7 * coat)[rng.integers(4)]
    layer.paint(nose, nose_colour * np.exp(0.3 * sample_noise(rng, 20))[..., None])
    nostrils = draw_oval(0.5 * nose_x_radius, nose_y - 2, 0.3 * nose_x_radius, 0.3 * nose_y_radius, 2, 0.5)
    lip_y, half_width = nose_y - nose_y_radius - rng.uniform(6, 22), rng.uniform(8, 20)
    lips = [np.array([(0, nose_y), (0, lip_y)]), build_arc(half_width, lip_y, half_width, rng.uniform(-7, 1))]
    lines = draw_curves(lips[rng.random() < 0.3 :], rng.uniform(1, 4))
    layer.add_shadow(blur_field(mirror_mask(np.maximum(nostrils, lines)), 0.8) * rng.uniform(0.5, 1))
    whiskers = [np.array([(18, lip_y + 5), (80, lip_y + y)]) for y in rng.uniform(-30, 20, 5)]
    layer.paint(mirror_mask(draw_curves(whiskers, 0.5)) * rng.random() ** 2, 235)


def _paint_primate(layer: Layer, rng: Generator) -> None:
    """Paint a bare face over fur. Unlike a human's, it has no white sclera, no bridge of the nose and no lips."""
    strands, nose_y = canvas.sample_strands(rng, 10), rng.uniform(-14, 8)
    layer.paint(_FULL * rng.uniform(0.3, 0.9), canvas.sample_hair_colour(rng) * np.exp(0.25 * strands)[..., None])
    sockets = mirror_mask(draw_oval(EYE_X_MM - 3, EYE_Y_MM, *rng.uniform((22, 15), (32, 26))))
    bare = np.maximum(sockets, draw_oval(0, -15, *rng.uniform((26, 35), (50, 55))))
    grey = rng.uniform(25, 110) * rng.uniform(0.85, 1.15, 3)
    skin = grey if rng.random() < 0.7 else rng.uniform(0.6, 1.1) * np.array([215, 150, 135])
    shading = np.exp(rng.uniform(0.05, 0.25) * (sample_noise(rng, 8) + 0.5 * sample_noise(rng, 50)))[..., None]
    layer.paint((blur_field(bare, rng.uniform(1, 4)) * (1.1 + 0.15 * strands)).clip(0, 1), skin * shading)
    layer.add_shadow(rng.uniform(0.1, 0.7) * blur_field(mirror_mask(draw_oval(EYE_X_MM, EYE_Y_MM + 3, 19, 11)), 2))
    radius_x, radius_y = rng.uniform(7, 14) * rng.uniform((1, 0.55), (1, 1))
    opening = mirror_mask(draw_oval(EYE_X_MM, EYE_Y_MM, radius_x, radius_y))
    _paint_eyes(layer, opening, np.array([90, 55, 30]) * rng.random(), 0.8 * radius_x, 0.7, rng)
    nostril_x, nostril_radius_x, nostril_radius_y, angle = rng.uniform((5, 4, 2, 0), (13, 10, 5, 1))
    nostrils = mirror_mask(draw_oval(nostril_x, nose_y, nostril_radius_x, nostril_radius_y, 2, angle))
    mouth = draw_curves([build_arc(0, rng.uniform(-45, -28), rng.uniform(22, 42), rng.uniform(0, 9))], 2.5)
    layer.add_shadow(blur_field(np.maximum(nostrils, mouth), rng.uniform(0.6, 1.5)) * rng.uniform(0.5, 1))


def _stylize_photo(photo: Pixels, rng: Generator) -> Pixels:
    """Return `photo` as a line drawing, as a stencil, or with ink lines over a few flat colours."""
    grey = np.log(photo.mean(axis=2, dtype=np.float32) + 8)
    detail = blur_field(grey, rng.uniform(1.2, 2.5)) - blur_field(grey, 0.6)
    ink = (rng.uniform(1, 4) * (detail / np.quantile(detail, rng.uniform(0.85, 0.95)) - 0.7)).clip(0, 1)
    tone, smooth = np.median(photo[50:70, 20:76], axis=(0, 1)), blur_field(grey, rng.uniform(0.7, 1.5))
    is_dark = smooth < np.quantile(smooth[20:100, 16:80], rng.uniform(0.1, 0.4))
    if (style := rng.random()) < 0.35:
        hatching = np.sin((X_MM + rng.normal() * Y_MM) * rng.uniform(0.8, 1.5) + sample_noise(rng)) > 0
        paper, ink = (
            rng.uniform(225, 255) * np.power((1, 0.97, 0.9), rng.random()),
            ink + rng.random() * is_dark * hatching,
        )
    elif style < 0.5:
        paper, ink = np.full(3, 250.0), ink + is_dark
    else:
        paper = tone * rng.uniform(0.9, 1.3) * (1 - is_dark[..., None] * rng.uniform(0.1, 0.4) * np.array([0.8, 1, 1]))
    return np.asarray((paper * (1 - rng.uniform(0.6, 1) * ink.clip(0, 1))[..., None]).clip(0, 255), np.uint8)
