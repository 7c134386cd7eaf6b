"""Renders a large image in bands of rows."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from depth_service.geometry.rasterizer import Raster, rasterize_triangles
from rilievo.arrays import Array, Floats, Ints
from rilievo.server.cores import map_with_spare_core

# A band of rows fits in the processor's cache, unless the mesh is so large that each band's pass over it costs more.
_MIN_BAND_PIXELS, _BAND_PIXELS_PER_VERTEX = 100_000, 10


def render_bands(
    screen: Floats, triangles: Ints, size: Sequence[int], shade: Callable[[Raster], Array], *, perspective: bool
) -> Array:
    """Rasterise and `shade` an image of `size` (width, height) in bands of rows, which two cores can share."""
    (width, height), corner_rows = size, screen[:, 1].take(triangles.T)
    first_rows, last_rows = corner_rows.min(axis=0), corner_rows.max(axis=0)
    band_height = math.ceil(max(_MIN_BAND_PIXELS, _BAND_PIXELS_PER_VERTEX * len(screen)) / width)

    def render_band(top: int) -> Array:
        visible = triangles.compress((last_rows >= top) & (first_rows < top + band_height), axis=0)
        shifted, row_count = screen.copy(), min(band_height, height - top)
        shifted[:, 1] -= top
        return shade(rasterize_triangles(shifted, visible, width, row_count, perspective=perspective))

    return np.concatenate(map_with_spare_core(render_band, range(0, height, band_height)))
