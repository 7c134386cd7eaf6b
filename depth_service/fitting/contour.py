"""Fits the occluding contour of a turned face to the edge in its image. Landmarks there are only extrapolated."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np
from numba import njit

from depth_service.fitting.equations import FitState, NormalEquations
from depth_service.fitting.view import ViewParameters
from depth_service.io.pyramid import ImagePyramid
from depth_service.morphable_model.model import MorphableModel
from rilievo.arrays import Floats, Ints

# The contour's weight rises from 0 to 1 over this range of yaw, so that the shape is continuous in the pose.
_MIN_YAW_DEGREES, _FULL_WEIGHT_YAW_DEGREES = 14.0, 22.0
_POINT_SPACING_MM, _MIN_POINT_COUNT = 4.0, 8
# Offsets along the outward normal at which the image is sampled, and the distance between the two sides of an edge.
_STEP_MM, _EDGE_WIDTH_STEPS = 0.5, 3
_SAMPLE_OFFSETS_MM = np.arange(-12, 7 + _STEP_MM, _STEP_MM)
_EDGE_OFFSETS_MM = _SAMPLE_OFFSETS_MM[:-_EDGE_WIDTH_STEPS] + _EDGE_WIDTH_STEPS * _STEP_MM / 2
# From log RGB to luminance and two chroma axes. Chroma has more weight, because shading does not change it.
_COLOUR_AXES = np.array([(0.33, 0.34, 0.33), (1.5, -1.5, 0), (0.75, 0.75, -1.5)], np.float32)
_LOG_LEVELS = np.log(np.arange(256, dtype=np.float32) + 20)
# The colour difference of an edge of strength 0.5, the scale of its log-likelihood, and the cost of crossing it.
_EDGE_CONTRAST, _EDGE_SCORE, _CROSSING_PENALTY = 0.13, 2.5, 1.25
# The prior on an edge's offset from the fitted contour, and on its change from one contour point to the next. The first
# is wider than the fit's error of about 2 mm, because the chain applies it at every point.
_OFFSET_STD_MM, _OFFSET_CHANGE_STD_MM = 7.0, 0.6
_OUTLIER_MM = 8.0


@dataclass(frozen=True)
class ContourMatches:
    """N vertices on the occluding contour, and the image edge that is matched to each."""

    vertex_indices: Ints  # (N,)
    points: Floats  # (N, 2) pixels on the edge
    normals: Floats  # (N, 2) outward unit vectors in the image
    weights: Floats  # (N,) inverse standard deviations in 1/mm; near 0 where the edge is weak or ambiguous


@dataclass(frozen=True)
class ContourFitter:
    """Refines single-view fits of one template against the occluding contour on the far side of the face."""

    template: MorphableModel
    noise_mm: Floats  # (V,) standard deviation of the image edge from the surface, if the vertex is on the contour

    def refine_fit(
        self, image: ImagePyramid, fit: FitState, build_equations: Callable[[FitState], NormalEquations]
    ) -> FitState:
        """Return the single-view `fit` after a step toward the image edges, or unchanged if it is nearly frontal.

        `build_equations` returns the other terms of the fit (landmarks and priors), linearised at its argument.
        """
        if (matches := self.match_edges(image, fit.identity, fit.views[0])) is None:
            return fit
        equations = build_equations(fit)
        self.add_residuals(equations, 0, matches)
        return equations.solve()

    def match_edges(self, image: ImagePyramid, identity: Floats, view: ViewParameters) -> ContourMatches | None:
        """Search `image` for the edge near the fitted contour. Return None if the face is nearly frontal."""
        camera = view.pose.camera_in_head
        yaw_degrees = math.degrees(math.atan2(camera[0], math.hypot(camera[1], camera[2])))
        if abs(yaw_degrees) <= _MIN_YAW_DEGREES:
            return None
        screen_mm = view.to_screen(self.template.compute_vertices(identity, view.expression))[:, :2] / view.scale
        up_point, origin = view.to_screen(np.array([(0, 10.0, 0), (0, 0, 0)]))[:, :2]
        up = (up_point - origin) / np.linalg.norm(up_point - origin)
        outward = math.copysign(1, yaw_degrees) * np.array([up[1], -up[0]])
        indices = _select_outermost(screen_mm @ up / _POINT_SPACING_MM, screen_mm @ outward)
        if len(indices) < _MIN_POINT_COUNT:
            return None
        tangents = np.gradient(cv2.blur(screen_mm[indices], (1, 3), borderType=cv2.BORDER_REPLICATE), axis=0)
        normals = tangents[:, ::-1] * (1, -1) * math.copysign(1, yaw_degrees)
        normals /= np.linalg.norm(normals, axis=1, keepdims=True)
        points = view.scale * screen_mm[indices]
        offsets_mm, variances, strengths = _locate_edges(_measure_contrast(image, points, normals, view.scale))
        points += view.scale * offsets_mm[:, None] * normals
        is_inside = image.contains_points(points)
        yaw_weight = np.interp(abs(yaw_degrees), (_MIN_YAW_DEGREES, _FULL_WEIGHT_YAW_DEGREES), (0, 1))
        variances += self.noise_mm[indices] ** 2 * (1 + (offsets_mm / _OUTLIER_MM) ** 2)
        return ContourMatches(indices, points, normals, yaw_weight * is_inside * strengths / np.sqrt(variances))

    def add_residuals(self, equations: NormalEquations, index: int, matches: ContourMatches) -> None:
        """Add the distances from the contour vertices to their edges, for the view at `index`."""
        view = equations.fit.views[index]
        pixels, jacobian = view.linearize(self.template.surface[matches.vertex_indices], equations.fit.identity)
        directions = matches.normals * (matches.weights / view.scale)[:, None]
        rows = np.einsum("nc,ncp->np", directions.astype(np.float32), jacobian)
        equations.add_residuals([index], rows, ((pixels - matches.points) * directions).sum(axis=1))


@njit(cache=True, nogil=True)
def _select_outermost(heights: Floats, distances: Floats) -> Ints:
    """Return the index of the largest of the (V,) `distances` in each unit interval of `heights`, from the bottom."""
    bottom = min(heights)
    indices = np.full(int(min(max(heights) - bottom, 1000.0)) + 1, -1)
    for vertex in range(len(heights)):
        interval = min(max(int(heights[vertex] - bottom), 0), len(indices) - 1)
        if indices[interval] < 0 or distances[vertex] > distances[indices[interval]]:
            indices[interval] = vertex
    return indices[indices >= 0]


def _measure_contrast(image: ImagePyramid, points: Floats, normals: Floats, px_per_mm: float) -> Floats:
    """Return the (N, S) colour differences across `_EDGE_OFFSETS_MM` along the (N, 2) `normals` from `points`."""
    pixels, to_level = image.get_level(2 * _STEP_MM * px_per_mm)
    # Three parallel lines average out noise, stubble and single hairs.
    along = np.multiply.outer((-1.2, 0, 1.2), normals[:, ::-1] * (1, -1))[:, :, None]
    positions = points[:, None] + px_per_mm * (along + _SAMPLE_OFFSETS_MM[:, None] * normals[:, None])
    coordinates = (positions.reshape(-1, 2) @ to_level[:2, :2].T + to_level[:2, 2]).astype(np.float32)
    samples = cv2.remap(pixels, coordinates[None], None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    colours = _LOG_LEVELS[np.asarray(samples, np.uint8)].reshape(3, len(points), -1, 3).mean(axis=0) @ _COLOUR_AXES.T
    return np.asarray(np.linalg.norm(colours[:, _EDGE_WIDTH_STEPS:] - colours[:, :-_EDGE_WIDTH_STEPS], axis=2))


def _locate_edges(contrast: Floats) -> tuple[Floats, Floats, Floats]:
    """Infer a smooth edge from the (N, S) `contrast`, as a hidden Markov chain along the contour.

    Returns:
        Each point's (N,) posterior mean offset in mm, its variance, and the edge strength from 0 to 1.
    """
    strengths = contrast**2 / (contrast**2 + _EDGE_CONTRAST**2)
    # The face ends at the first edge from the inside. Later ones, even if stronger, belong to hair or the background.
    crossed = np.maximum.accumulate(np.pad(strengths, ((0, 0), (_EDGE_WIDTH_STEPS + 1, 0))), axis=1)
    scores = _EDGE_SCORE * (np.log1p(contrast / _EDGE_CONTRAST) - _CROSSING_PENALTY * crossed[:, : contrast.shape[1]])
    likelihoods = np.exp(scores - 0.5 * (_EDGE_OFFSETS_MM / _OFFSET_STD_MM) ** 2)
    changes = np.subtract.outer(_EDGE_OFFSETS_MM, _EDGE_OFFSETS_MM) / _OFFSET_CHANGE_STD_MM
    posterior = _compute_marginals(likelihoods, (1 + changes**2 / 3) ** -2)
    offsets_mm = posterior @ _EDGE_OFFSETS_MM
    return offsets_mm, posterior @ _EDGE_OFFSETS_MM**2 - offsets_mm**2, (posterior * strengths).sum(axis=1)


@njit(cache=True, nogil=True, fastmath=True)
def _compute_marginals(likelihoods: Floats, transitions: Floats) -> Floats:
    """Run the forward-backward algorithm on (N, S) `likelihoods`, with symmetric (S, S) `transitions`."""
    marginals, count = likelihoods.copy(), len(likelihoods)
    for start, stop, step in ((0, count - 1, 1), (count - 1, 0, -1)):
        message = np.ones(likelihoods.shape[1])
        for point in range(start, stop, step):
            previous, message = message * likelihoods[point], np.zeros(len(message))
            for source in range(len(message)):
                for target in range(len(message)):
                    message[target] += transitions[source, target] * previous[source]
            message /= sum(message)
            marginals[point + step] *= message
    for point in range(count):
        marginals[point] /= sum(marginals[point])
    return marginals
