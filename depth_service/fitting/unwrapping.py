"""Resamples a photo onto a chart of the template, such as its UV layout or the frontal view."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from depth_service.fitting.view import ViewParameters
from depth_service.geometry.rasterizer import Raster, rasterize_triangles
from depth_service.io.pyramid import ImagePyramid
from rilievo.arrays import Array, Floats, Ints, Pixels
from rilievo.io.meshes.mesh import compute_vertex_normals
from rilievo.server.cores import run_in_background

# An image, its view, and the (V, 3) fitted vertices in mm with its expression.
FittedImage = tuple[ImagePyramid, ViewParameters, Floats]
UV_CHART_WIDTH_MM = 190.0  # the approximate extent of the UV layout on the face
_DEPTH_BUFFER_PX = 160
_DEPTH_TEST_TOLERANCE_MM = 3.0
# A portrait's texture needs the finest level up to this size, whose decode takes no longer than the detection and fit.
_MAX_PREFETCHED_PIXELS = 4_000_000


@dataclass(frozen=True)
class UnwrappedImage:
    """A photo resampled onto a chart."""

    colours: Pixels  # (H, W, 3)
    weights: Floats  # (H, W) float32: 0 where the surface is not visible, 1 where it faces the camera


@dataclass(frozen=True)
class LevelCrop:
    """The part of a pyramid level that a mesh covers."""

    pixels: Pixels  # (H, W, 3)
    from_image: Floats  # (2, 3) transform from image coordinates to those of `pixels`
    coordinates: Floats  # (2, V) column and row of each vertex in `pixels`


def rasterize_uv_chart(uv: Floats, triangles: Ints, size: int) -> Raster:
    """Rasterise the (V, 2) UV layout, whose v axis points up, on a square of `size` pixels."""
    screen = np.c_[uv[:, 0] * size - 0.5, (1 - uv[:, 1]) * size - 0.5, np.zeros(len(uv))]
    return rasterize_triangles(screen, triangles, size, size, perspective=False)


def unwrap_image(
    chart: Raster, image: ImagePyramid, view: ViewParameters, vertices: Floats, mm_per_px: float
) -> UnwrappedImage:
    """Sample a photo at each pixel of a chart.

    Args:
        chart: The template, rasterised in the chart's layout.
        image: The photo.
        view: The pose and camera fitted to the photo.
        vertices: The (V, 3) fitted vertices in head-frame mm, with the photo's expression.
        mm_per_px: The approximate pixel pitch of the chart, which selects the pyramid level.
    """
    pixels, to_level = image.get_level(mm_per_px * view.scale)
    coordinates = chart.interpolate(view.to_screen(vertices)[:, :2] @ to_level[:2, :2].T + to_level[:2, 2])
    colours: Array = cv2.remap(pixels, coordinates, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    weights = compute_vertex_weights((image, view, vertices), chart.triangles)
    return UnwrappedImage(colours, chart.interpolate(weights[:, None])[..., 0])


def prefetch_level(image: ImagePyramid) -> ImagePyramid:
    """Start to decode the level that a texture probably needs, if a core is spare. Return `image`."""
    reduction = math.ceil(math.sqrt(image.width * image.height / _MAX_PREFETCHED_PIXELS))
    if reduction <= 2:
        run_in_background(lambda: image.get_level(reduction))  # an error recurs when the level is read
    return image


def crop_level(fitted_image: FittedImage, mm_per_px: float, margin_mm: float = 0) -> LevelCrop:
    """Crop the mesh's box, enlarged by `margin_mm`, from the pyramid level that resolves `mm_per_px`."""
    image, view, vertices = fitted_image
    pixels, to_level = image.get_level(mm_per_px * view.scale)
    axes = to_level[:2, :2] @ view.to_screen(vertices)[:, :2].T + to_level[:2, 2:]
    margin_px, limits = margin_mm * view.scale * math.hypot(*to_level[0, :2]), np.array(pixels.shape[1::-1]) - 1
    bounds = axes.min(axis=1) - margin_px, axes.max(axis=1) + margin_px + 1
    (left, top), (right, bottom) = (bound.clip(0, limits).astype(int) for bound in bounds)
    from_image = to_level[:2] - ((0, 0, left), (0, 0, top))
    return LevelCrop(pixels[top : bottom + 1, left : right + 1], from_image, axes - ((left,), (top,)))


def compute_vertex_weights(fitted_image: FittedImage, triangles: Ints) -> Floats:
    """Return (V,) weights: 0 if a vertex is occluded, outside the image or edge-on, and 1 if it faces the camera."""
    image, view, vertices = fitted_image
    screen = view.to_screen(vertices)
    xy = np.ascontiguousarray(screen[:, :2].T)
    xy = (xy - xy.min(axis=1, keepdims=True)) * ((_DEPTH_BUFFER_PX - 1) / np.ptp(xy, axis=1).max())
    scaled = np.array([*xy, screen[:, 2]]).T
    raster = rasterize_triangles(scaled, triangles, _DEPTH_BUFFER_PX, _DEPTH_BUFFER_PX, perspective=True)
    column, row = np.rint(xy).astype(int)
    occluded = 1 / screen[:, 2] - 1 / raster.inverse_depth[row, column] > _DEPTH_TEST_TOLERANCE_MM
    outside = ~image.contains_points(screen)
    cosines = view.compute_view_cosines(vertices, compute_vertex_normals(vertices, triangles))
    # Near the silhouette, a fitting error of 1 mm would sample the background.
    return np.where(occluded | outside, 0, np.clip((cosines - 0.15) / 0.85, 0, 1) ** 2)
