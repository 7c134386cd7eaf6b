"""Drawing on `PRIOR_GRID`. Positions and sizes are in head-frame mm, and colours are RGB from 0 to 255."""

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from depth_service.morphable_model.regions import PRIOR_GRID
from rilievo.arrays import Array, Floats

SHAPE = PRIOR_GRID.height, PRIOR_GRID.width
_ROWS, _COLUMNS = np.indices(SHAPE, np.float32)
X_MM = (_COLUMNS - (PRIOR_GRID.width - 1) / 2) * PRIOR_GRID.mm_per_px
Y_MM = PRIOR_GRID.top_mm - _ROWS * PRIOR_GRID.mm_per_px
EYE_X_MM, EYE_Y_MM, MOUTH_Y_MM = 31, 34, -35
# The channels of a layer. Its colour is premultiplied by its opacity, and is COLOUR + SKIN * the face's skin tone.
COLOUR, SKIN, OPACITY, OCCLUSION = slice(0, 3), slice(3, 4), slice(4, 5), slice(5, 6)
LAYER_SCALE = (1, 1, 1, 128, 255, 255)  # of each channel, when it is stored as uint8
_SUPERSAMPLING = 3


class Layer:
    """An image with transparency, to be composited over any face."""

    def __init__(self) -> None:
        self._channels = np.zeros((len(LAYER_SCALE), *SHAPE), np.float32)

    def paint(self, opacity: Floats, colour: ArrayLike = 0, skin: ArrayLike = 0, *, occludes: bool = False) -> None:
        """Paint `colour`, (3,) or (H, W, 3), plus `skin`, a scalar or (H, W), times the skin tone."""
        colours = np.moveaxis(np.broadcast_to(np.asarray(colour, np.float32), (*SHAPE, 3)), 2, 0)
        opacity = opacity.astype(np.float32)
        for channel, value in zip(self._channels, (*colours, skin, 1, 1)[: 5 + occludes], strict=False):
            channel += opacity * (np.asarray(value, np.float32) - channel)

    def add_shadow(self, darkness: Floats) -> None:
        """Multiply the layer and the face below it by 1 - `darkness`, which is (H, W)."""
        self.paint(darkness.clip(0, 1))

    def to_bytes(self) -> Array:
        """Return the (6, H, W) uint8 channels, each multiplied by its `LAYER_SCALE`."""
        return (self._channels * np.array(LAYER_SCALE, np.float32)[:, None, None] + 0.5).clip(0, 255).astype(np.uint8)


def blur_field(field: Floats, sigma_px: float) -> Floats:
    """Return `field` after a Gaussian blur."""
    return np.asarray(cv2.GaussianBlur(field.astype(np.float32), (0, 0), sigma_px), np.float32)


def draw_oval(x: float, y: float, radius_x: float, radius_y: float, power: float = 2, angle: float = 0) -> Floats:
    """Return the (H, W) antialiased mask of a superellipse."""
    t = np.linspace(0, 2 * np.pi, 40, endpoint=False)
    along, across = (np.sign(wave) * np.abs(wave) ** (2 / power) for wave in (np.cos(t), np.sin(t)))
    points = (radius_x * along + 1j * radius_y * across) * np.exp(1j * angle)
    return draw_curves([np.c_[x + points.real, y + points.imag]])


def draw_curves(curves: list[Floats], width_mm: float | None = None) -> Floats:
    """Return the (H, W) antialiased mask of (N, 2) polylines of `width_mm`, or of filled polygons if that is None."""
    per_mm, (height, width) = _SUPERSAMPLING / PRIOR_GRID.mm_per_px, SHAPE
    origin = (_SUPERSAMPLING * width - 1) / 2, per_mm * PRIOR_GRID.top_mm + (_SUPERSAMPLING - 1) / 2
    pixels = [np.rint(np.asarray(curve) * (per_mm, -per_mm) + origin).astype(np.int32) for curve in curves]
    mask = np.zeros((_SUPERSAMPLING * height, _SUPERSAMPLING * width), np.uint8)
    if width_mm is None:
        cv2.fillPoly(mask, pixels, (255,))
    else:
        cv2.polylines(mask, pixels, False, (255,), max(round(width_mm * per_mm), 1))
    return cv2.resize(mask, (width, height), interpolation=cv2.INTER_AREA).astype(np.float32) / 255


def build_arc(x: float, y: float, half_width: float, height: float, slope: float = 0) -> Floats:
    """Return the (N, 2) points of a parabola whose middle is `height` above the middle of its ends, (`x`, `y`)."""
    t = np.linspace(-1, 1, 15)
    return np.column_stack([x + half_width * t, y + height * (1 - t**2) + slope * half_width * t])


def mirror_mask(mask: Floats) -> Floats:
    """Return the union of an (H, W) mask and its mirror image."""
    return np.maximum(mask, mask[:, ::-1])


def draw_outline(mask: Floats, width_px: float) -> Floats:
    """Return the (H, W) mask of a line along the edge of `mask`."""
    blurred = blur_field(mask, width_px)
    return np.asarray((6 * blurred * (1 - blurred) - 0.4).clip(0, 1))


def sample_noise(rng: Generator, max_cells: float = 40) -> Floats:
    """Return (H, W) smooth noise of about unit variance, with a random frequency along each axis."""
    cells = np.rint(2 * (max_cells / 2) ** rng.random() * rng.uniform(1, 2, 2)).astype(int)
    noise = rng.standard_normal(cells, np.float32)
    return np.asarray(cv2.resize(noise, SHAPE[::-1], interpolation=cv2.INTER_CUBIC), np.float32)


def sample_strands(rng: Generator, origin_y_mm: float) -> Floats:
    """Return (H, W) noise of about unit variance that resembles hair growing away from (0, `origin_y_mm`)."""
    angle = np.arctan2(X_MM, origin_y_mm - Y_MM) + 0.06 * rng.random() * sample_noise(rng, 10)
    radius, strands = np.hypot(X_MM, Y_MM - origin_y_mm), np.zeros(SHAPE, np.float32)
    for cells_per_radian in rng.uniform((6, 20), (20, 60)):
        columns, rows = np.array([(angle + 4) * cells_per_radian, radius / rng.uniform(2, 14)], np.float32)
        noise = rng.standard_normal((32, 128), np.float32)
        strands += cv2.remap(noise, columns, rows, cv2.INTER_LINEAR, None, cv2.BORDER_WRAP)
    return strands


def sample_colour(rng: Generator) -> Floats:
    """Return a (3,) colour of any hue. Colours of low saturation are the most frequent."""
    return np.asarray(rng.uniform(10, 255) * (1 - rng.random() * rng.random(3)))


def sample_hair_colour(rng: Generator) -> Floats:
    """Return a (3,) colour from black through brown and red to white."""
    return np.asarray(
        rng.choice((25, 60, 120, 200)) * rng.uniform(0.6, 1.2) * np.power((1, 0.85, 0.7), 2 * rng.random())
    )
