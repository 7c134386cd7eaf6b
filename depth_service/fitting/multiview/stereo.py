"""Stereo in texture space: the disparity of a skin patch between two unwrapped views measures the shape error."""

from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np

from depth_service.fitting.charts import UvChart
from depth_service.fitting.equations import FitState
from depth_service.fitting.multiview.matching import PatchMatches, extract_skin_detail, invert_matrices, match_patches
from depth_service.fitting.unwrapping import UV_CHART_WIDTH_MM, FittedImage, compute_vertex_weights, crop_level
from depth_service.fitting.view import ViewParameters
from depth_service.fitting.view_vectors import POSE_PARAMETER_COUNT
from depth_service.morphable_model.model import Anchors, LinearShapeModel, MorphableModel
from rilievo.arrays import Array, Floats

_MIN_PATCH_WEIGHT = 0.08
# Overlapping patches have correlated errors, so their variances are inflated and given a lower bound.
_VARIANCE_INFLATION, _MIN_STD_MM = 10.0, 0.25
_CROP_MARGIN_MM = 12.0  # for the mesh's motion during the iterations that share a `SourceImage`
_LOG_LEVELS = np.log(np.arange(256, dtype=np.float32) + 8)


@dataclass(frozen=True)
class SourceImage:
    """The part of unwrapping an image that a few iterations share, because a small step hardly changes it."""

    log_grey: Floats  # (H, W) float32, around the face
    to_crop: Floats  # (2, 3) from image coordinates to those of `log_grey`
    mask: Floats  # on the grid's `chart`, from 0 to 1
    patch_weights: Floats  # (N,) visibility of each patch; highest where it faces the camera


@dataclass(frozen=True)
class UnwrappedView:
    """One image, unwrapped into the UV chart with the current fit."""

    detail: Floats  # of `extract_skin_detail`
    patch_weights: Floats  # (N,) those of the source, and 0 where the projection is degenerate
    chart_jacobians: Floats  # (N, 2, 2) derivatives of image pixels with respect to chart pixels


# Two views by index, in the order in which they were passed to `PatchGrid.match`.
ViewPair = dict[int, UnwrappedView]


class PatchGrid:
    """A regular grid of patches on the morphable model's UV chart, at one resolution."""

    def __init__(self, template: MorphableModel, size: int, cell_px: int, *, is_sparse: bool = False) -> None:
        """Build the grid on a chart of `size` pixels. A patch has a side of 2 `cell_px`, which must be even.

        Patches are `cell_px` apart. If `is_sparse`, every other one is omitted, as on a checkerboard.
        """
        # Coordinates and weights are smooth, so they are interpolated at half the size.
        self.chart = chart = UvChart(template.uv, template.triangles, size // 2)
        self._triangles, self._cell_px, self.mm_per_px = template.triangles, cell_px, UV_CHART_WIDTH_MM / size
        step, count = cell_px // 2, (size - 2) // cell_px - 1
        is_inside = chart.is_inside[::step, ::step][: count + 2, : count + 2]
        is_used = is_inside[:-2, :-2] & is_inside[:-2, 2:] & is_inside[2:, :-2] & is_inside[2:, 2:]
        cells = np.argwhere(is_used)[:, ::-1]
        self.cells = cells[cells.sum(axis=1) % 2 == 0] if is_sparse else cells  # (N, 2) for `match_patches`
        x, y = (self.cells.T + 1) * step
        anchors = Anchors(chart.corners[y, x], chart.weights[y, x])
        self._anchors, self._surface, self._normals = anchors, template.surface, anchors.interpolate(template.normals)
        # (2, 2, N) flat indices into `chart` of four pixels around each patch's centre: before and after, by axis.
        self._probe_px = step // 2
        self._probes = y * chart.size_px + x + self._probe_px * np.outer((-1, 1), (1, chart.size_px))[..., None]

    def prepare_image(self, fitted_image: FittedImage) -> SourceImage:
        """Crop the pyramid level that resolves the chart, and determine which parts of the chart it shows."""
        crop = crop_level(fitted_image, self.mm_per_px, _CROP_MARGIN_MM)
        log_grey = cv2.LUT(cv2.cvtColor(crop.pixels, cv2.COLOR_RGB2GRAY), _LOG_LEVELS)
        weights = self.chart.interpolate(compute_vertex_weights(fitted_image, self._triangles)) * self.chart.is_inside
        patch_weights = weights.take(self._probes).min(axis=(0, 1))
        return SourceImage(np.asarray(log_grey), crop.from_image, np.minimum(25 * weights, 1), patch_weights)

    def unwrap_view(self, source: SourceImage, view: ViewParameters, vertices: Floats) -> UnwrappedView:
        """Unwrap `source` into the chart, using the (V, 3) head-frame `vertices` in mm."""
        to_crop, size = source.to_crop, 2 * self.chart.size_px
        coordinates = self.chart.interpolate(to_crop[:, :2] @ view.to_screen(vertices)[:, :2].T + to_crop[:, 2:])
        x, y = (cv2.resize(axis, (size, size)) for axis in coordinates)
        log_grey: Array = cv2.remap(source.log_grey, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        probes = coordinates.reshape(2, -1).take(self._probes, axis=1)
        jacobians = np.tensordot(np.linalg.inv(to_crop[:, :2]), probes[:, 1] - probes[:, 0], 1) / (4 * self._probe_px)
        determinants = jacobians[0, 0] * jacobians[1, 1] - jacobians[0, 1] * jacobians[1, 0]
        weights = source.patch_weights * (np.abs(determinants) > (0.15 * self.mm_per_px * view.scale) ** 2)
        return UnwrappedView(extract_skin_detail(log_grey, source.mask), weights, jacobians.transpose(2, 0, 1))

    def match(self, pair: ViewPair, search_radius: int) -> PatchMatches:
        """Match the patches that are visible in both views, within `search_radius` chart pixels."""
        first, second = pair.values()
        visible = np.flatnonzero(np.minimum(first.patch_weights, second.patch_weights) > _MIN_PATCH_WEIGHT)
        matches = match_patches(first.detail, second.detail, self.cells[visible], self._cell_px, search_radius)
        return replace(matches, patch_indices=visible[matches.patch_indices])

    def estimate_heights(
        self, fit: FitState, vertices: dict[int, Floats], pair: ViewPair, matches: PatchMatches
    ) -> Floats:
        """Estimate the offsets along the normals, in mm, that cancel the disparities.

        `vertices` has the (V, 3) vertices in mm of each view, by index. Returns (N, 2) float32 values: each patch's
        offset times its precision, and that precision, which is 0 if it has no match.
        """
        anchors, normals = self._anchors[matches.patch_indices], self._normals[matches.patch_indices]
        disparity_per_mm = np.zeros_like(matches.disparities)
        for sign, (index, unwrapped) in zip((-1, 1), pair.items(), strict=True):
            view, positions = fit.views[index], anchors.interpolate(vertices[index])
            pixels_per_mm = (view.to_screen(positions + normals) - view.to_screen(positions))[:, :2]
            to_chart = invert_matrices(unwrapped.chart_jacobians[matches.patch_indices])
            disparity_per_mm += sign * np.einsum("nij,nj->ni", to_chart, pixels_per_mm)
        weighted = np.einsum("nij,nj->ni", invert_matrices(self._inflate_covariances(matches)), disparity_per_mm)
        precisions = np.einsum("ni,ni->n", weighted, disparity_per_mm) + 1e-9
        heights_mm = np.einsum("ni,ni->n", weighted, matches.disparities) / precisions
        # A disparity that no height explains indicates a false match.
        residuals_mm = np.hypot(*(matches.disparities - heights_mm[:, None] * disparity_per_mm).T) * self.mm_per_px
        precisions /= 1 + (residuals_mm / 0.5) ** 2 + (heights_mm / 2) ** 2
        values = np.zeros((len(self.cells), 2), np.float32)
        values[matches.patch_indices] = np.array([heights_mm * precisions, precisions]).T
        return values

    def sum_around_vertices(self, values: Floats, sigma_mm: float) -> Floats:
        """Return (V, C) sums of the (N, C) float32 patch `values`, weighted by a Gaussian whose peak is 1."""
        step = self._cell_px // 2
        count = self.chart.size_px // step + 1
        cells = np.zeros((count, count, values.shape[1]), np.float32)
        cells[self.cells[:, 1], self.cells[:, 0]] = values
        sigma_cells = sigma_mm / self.mm_per_px / self._cell_px
        blurred = 2 * np.pi * sigma_cells**2 * cv2.GaussianBlur(cells, (0, 0), sigma_cells)
        coordinates = (self.chart.vertex_coordinates[None] / step - 1).astype(np.float32)
        return np.asarray(cv2.remap(blurred, coordinates, None, cv2.INTER_LINEAR)[0])

    def compute_residuals(
        self, fit: FitState, pair: ViewPair, matches: PatchMatches, outlier_mm: float
    ) -> tuple[Floats, Floats]:
        """Return the arguments of `NormalEquations.add_residuals` that drive the disparities of `pair` to zero.

        Disparities above `outlier_mm` are down-weighted.
        """
        points, covariances = self._points[matches.patch_indices], self._inflate_covariances(matches)
        # A disparity along an image edge is not an outlier, so each is measured relative to its own covariance.
        outlier_precisions = invert_matrices(covariances + (outlier_mm / self.mm_per_px) ** 2 * np.eye(2))
        squared_distances = np.einsum("ni,nij,nj->n", matches.disparities, outlier_precisions, matches.disparities)
        whitening = _invert_cholesky_factors(covariances) / (1 + squared_distances)[:, None, None]
        blocks = []
        for sign, (index, unwrapped) in zip((-1, 1), pair.items(), strict=True):
            to_chart = sign * whitening @ invert_matrices(unwrapped.chart_jacobians[matches.patch_indices])
            blocks.append(to_chart.astype(np.float32) @ fit.views[index].linearize(points, fit.identity)[1])
        (first, second), start, stop = blocks, POSE_PARAMETER_COUNT, POSE_PARAMETER_COUNT + len(fit.identity)
        first[..., start:stop] += second[..., start:stop]
        jacobian = np.concatenate([first, second[..., :start], second[..., stop:]], axis=2)
        return jacobian.reshape(-1, jacobian.shape[2]), -np.einsum("nij,nj->ni", whitening, matches.disparities).ravel()

    @cached_property
    def _points(self) -> LinearShapeModel:
        return self._surface.sample_anchors(self._anchors)

    def _inflate_covariances(self, matches: PatchMatches) -> Floats:
        return _VARIANCE_INFLATION * matches.covariances + (_MIN_STD_MM / self.mm_per_px) ** 2 * np.eye(2)


def _invert_cholesky_factors(covariances: Floats) -> Floats:
    """Return the lower triangular (N, 2, 2) matrices that whiten errors with the (N, 2, 2) `covariances`."""
    (xx, xy), (_, yy) = covariances.T
    conditional_std = np.sqrt(yy - xy * xy / xx)
    return np.array([[1 / np.sqrt(xx), -xy / xx / conditional_std], [np.zeros_like(xx), 1 / conditional_std]]).T
