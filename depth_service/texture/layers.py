"""Resamples one photo into the UV layout, and estimates how reliable each texel is."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from depth_service.fitting.charts import UvChart
from depth_service.fitting.unwrapping import UV_CHART_WIDTH_MM, FittedImage, crop_level
from depth_service.morphable_model.model import MorphableModel
from depth_service.morphable_model.regions import PRIOR_GRID
from depth_service.texture.maps import MAP_SIZE_PX, compute_ramp, to_log_colours
from depth_service.texture.planes import Planes, sample_planes
from depth_service.texture.visibility import measure_contour_distances
from rilievo.arrays import Floats
from rilievo.io.meshes.mesh import compute_vertex_normals
from rilievo.server.cores import run_in_background

# The projection is nearly affine over a few texels, so coordinates are interpolated at this size and then resized.
_COORDINATE_SIZE_PX = 256
# A texel's confidence rises from 0 to 1 over these ranges of its view cosine and its distance from a contour.
_COSINE_RANGE, _DISTANCE_RANGE_MM = (0.2, 0.55), (1.0, 5.0)
_CLEARANCE_RANGE_MM = 6.0, 10.0  # the same for its clearance
# Where the surface faces the camera, the mesh's outline is the template's edge, and the skin continues beyond it.
_MAX_CONTOUR_COSINE, _MM_PER_COSINE = 0.6, 40.0


@dataclass(frozen=True)
class Layer:
    """One photo in the UV layout. N is `MAP_SIZE_PX`."""

    get_planes: Callable[[], Planes]  # waits for the sRGB image, which may need a second, finer decode
    colours: Floats  # (3, N, N) log colours
    confidence: Floats  # (N, N) from 0 to 1, by geometry alone
    cosines: Floats  # (N, N) between the normal and the direction to the camera
    clearance: Floats  # (N, N) 1 far from every contour, and 0 where an error of the fit could put a texel across one
    normals: Floats  # (V, 3) in the head frame
    camera_direction: Floats  # (3,) unit vector in the head frame


class LayerSampler:
    """Samples photos into the UV layout of one template, whose charts it caches."""

    def __init__(self, template: MorphableModel) -> None:
        self._template = template

    @cached_property
    def chart(self) -> UvChart:
        """The chart of the maps."""
        return UvChart(self._template.uv, self._template.triangles, MAP_SIZE_PX)

    @cached_property
    def hair_region(self) -> Floats:
        """The (N, N) mask, from 0 to 1, of the temples and the upper forehead."""
        x_mm, y_mm = self.chart.interpolate(self._template.surface.mean.T[:2])
        return np.maximum(compute_ramp(np.abs(x_mm), 50, 58) * compute_ramp(y_mm, 5, 20), compute_ramp(y_mm, 60, 68))

    @cached_property
    def _coordinate_chart(self) -> UvChart:
        return UvChart(self._template.uv, self._template.triangles, _COORDINATE_SIZE_PX)

    def sample_layer(self, fitted_image: FittedImage, size_px: int) -> Layer:
        """Return the layer of a photo, with `size_px` pixels on each side."""
        (image, view, vertices), triangles = fitted_image, self._template.triangles
        # The maps use the pyramid level that the shape prior has already decoded.
        coarse_crop = crop_level(fitted_image, PRIOR_GRID.mm_per_px)
        # A pyramid is not thread-safe, so only the background task reads its pixels from here on.
        get_planes = run_in_background(lambda: self._sample_planes(fitted_image, size_px))
        x, y = self.chart.interpolate(coarse_crop.coordinates)
        coarse = cv2.remap(coarse_crop.pixels, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        colours = to_log_colours(image.to_srgb(np.asarray(coarse)))
        normals = compute_vertex_normals(vertices, triangles)
        vertex_cosines = view.compute_view_cosines(vertices, normals)
        cosines = self.chart.interpolate(vertex_cosines)
        margins_mm = _MM_PER_COSINE * np.maximum(vertex_cosines - _MAX_CONTOUR_COSINE, 0)
        silhouette_mm, occluder_mm = measure_contour_distances(fitted_image, triangles)
        distances_mm = np.minimum(silhouette_mm + margins_mm, occluder_mm)
        distances_mm = self.chart.interpolate(distances_mm.clip(0, 2 * _CLEARANCE_RANGE_MM[1]))
        confidence = compute_ramp(cosines, *_COSINE_RANGE) * compute_ramp(distances_mm, *_DISTANCE_RANGE_MM)
        clearance = compute_ramp(distances_mm, *_CLEARANCE_RANGE_MM)
        camera = view.pose.camera_in_head
        direction = camera / np.linalg.norm(camera)
        return Layer(get_planes, colours, confidence, cosines, clearance, normals, direction)

    def _sample_planes(self, fitted_image: FittedImage, size_px: int) -> Planes:
        crop = crop_level(fitted_image, 1.4 * UV_CHART_WIDTH_MM / size_px)
        coordinates = self._coordinate_chart.interpolate(crop.coordinates)
        return sample_planes(fitted_image[0].to_srgb(crop.pixels), coordinates, size_px)
