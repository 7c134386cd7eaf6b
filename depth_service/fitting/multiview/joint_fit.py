"""Jointly refines one identity against several images, using landmarks, stereo and profile silhouettes."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TypeVar

import numpy as np

from depth_service.detection.silhouette import ProfileSilhouette
from depth_service.fitting.equations import FitState, IdentityPrior, NormalEquations
from depth_service.fitting.landmark_fit import add_landmark_residuals, add_predicted_view_prior
from depth_service.fitting.multiview.matching import PatchMatches
from depth_service.fitting.multiview.profile import ProfileModel
from depth_service.fitting.multiview.stereo import PatchGrid, SourceImage, ViewPair
from depth_service.fitting.view import ViewParameters
from depth_service.io.pyramid import ImagePyramid
from depth_service.morphable_model.face_pack import LandmarkModel
from depth_service.morphable_model.model import MorphableModel
from rilievo.arrays import Floats
from rilievo.errors import BadFitError
from rilievo.server.cores import map_with_spare_core
from rilievo.server.scheduler import run_checkpoint

Result = TypeVar("Result")

# Per stage, whose iterations share their visibility: whether to use the fine grid, and for each iteration the search
# radius in chart pixels and the outlier threshold in mm.
_SCHEDULE = [
    (False, [(8, 5.0), (6, 4.0), (4, 2.5), (3, 1.5)]),
    (True, [(4, 1.5), (3, 1.0), (3, 0.7)]),
]
_INITIAL_OUTLIER_MM = 5.0
# Per pass of the displacement: the search radius in chart pixels, and the blur relative to that of the last pass.
_DISPLACEMENT_SCHEDULE = [(5, 2.0), (3, 1.4), (3, 1.0)]
# The most frontal view's landmarks align the model with the facial features. The others only constrain the pose.
_SECONDARY_LANDMARK_WEIGHT = 0.15
# Images taken seconds apart have similar expressions. The prior widens as the estimated difference grows.
_EXPRESSION_DIFFERENCE_STD = 0.03
_MAX_PAIR_DEGREES = 65
_MAX_SILHOUETTE_ERROR_MM = 1.5
_IndexPairs = list[tuple[int, int]]


@dataclass(frozen=True)
class ViewObservation:
    """One image and the features detected in it."""

    label: str
    image: ImagePyramid
    features: Floats | ProfileSilhouette  # (468, 3) landmarks in pixels, or a profile's silhouette
    focal_px: float | None = None


@dataclass(frozen=True)
class JointFitter:
    """Fits several images of one person jointly."""

    template: MorphableModel
    landmarks: LandmarkModel  # with all of the model's components

    def fit(self, observations: Sequence[ViewObservation], initial: FitState, prior: IdentityPrior) -> FitState:
        """Return the refined fit, with one view for each observation.

        Args:
            observations: The images, which may include profiles.
            initial: One view for each observation that has landmarks. Their expressions and inverse depths are the
                means of the corresponding priors.
            prior: The prior on the identity coefficients.

        Raises:
            BadFitError: A profile's silhouette does not match a face, or the fit has no finite solution.
        """
        fit = prediction = self._add_profile_views(observations, initial)
        images, pairs = [observation.image for observation in observations], _find_stereo_pairs(fit)
        equations = NormalEquations(fit, prior)
        self._add_view_terms(equations, observations, prediction, _INITIAL_OUTLIER_MM)
        fit = equations.solve()
        for is_fine, iterations in _SCHEDULE:
            grid, sources = self.fine if is_fine else self.coarse, dict[int, SourceImage]()
            for search_radius, outlier_mm in iterations:
                equations = NormalEquations(fit, prior)
                self._add_view_terms(equations, observations, prediction, outlier_mm)
                vertices = self._compute_view_vertices(fit, pairs, self.template.compute_neutral(fit.identity))
                sources = sources or _prepare_images(grid, images, fit, vertices)
                process = partial(grid.compute_residuals, fit, outlier_mm=outlier_mm)
                for pair, terms in _match_pairs(grid, sources, fit, vertices, pairs, search_radius, process):
                    equations.add_residuals(pair, *terms)
                fit = equations.solve()
        return fit

    def compute_displacement(
        self, images: Sequence[ImagePyramid], fit: FitState, blur_mm: float = 2.5, prior_std_mm: float = 1.3
    ) -> Floats:
        """Return the (V,) displacement along the normals, in mm, that explains the disparity remaining after `fit`.

        Each pass matches the images on the surface that the earlier passes displaced, where patches distort less. The
        last is smoothed by a Gaussian of `blur_mm`. Where the skin has little texture to match, a zero-mean prior of
        `prior_std_mm` dominates.
        """
        grid, pairs, sources = self.dense, _find_stereo_pairs(fit), dict[int, SourceImage]()
        neutral = self.template.compute_neutral(fit.identity)
        displacement_mm = np.zeros(len(neutral), np.float32)
        for search_radius, blur_factor in _DISPLACEMENT_SCHEDULE:
            vertices = self._compute_view_vertices(
                fit, pairs, neutral + displacement_mm[:, None] * self.template.normals
            )
            sources = sources or _prepare_images(grid, images, fit, vertices)
            process = partial(grid.estimate_heights, fit, vertices)
            results = _match_pairs(grid, sources, fit, vertices, pairs, search_radius, process)
            sums = sum((values for _, values in results), np.zeros((len(grid.cells), 2), np.float32))
            weighted, precision = grid.sum_around_vertices(sums, blur_factor * blur_mm).T
            displacement_mm += weighted / (precision + prior_std_mm**-2)
        return displacement_mm

    def _compute_view_vertices(self, fit: FitState, pairs: _IndexPairs, neutral: Floats) -> dict[int, Floats]:
        """Return the (V, 3) `neutral` vertices with the expression of each view in `pairs`, by its index."""
        indices = sorted(set(itertools.chain(*pairs)))
        return {
            index: neutral + self.template.compute_expression_offsets(fit.views[index].expression) for index in indices
        }

    def _add_profile_views(self, observations: Sequence[ViewObservation], initial: FitState) -> FitState:
        initial = initial.pad_components(self.template.surface)
        landmark_views, identities = iter(initial.views), []
        views: list[ViewParameters] = []
        for observation in observations:
            if not isinstance(observation.features, ProfileSilhouette):
                views.append(next(landmark_views))
                continue
            size, focal_px = (observation.image.width, observation.image.height), observation.focal_px
            profile_fit, error_mm = self._profile.initialize_fit(observation.features, initial.identity, size, focal_px)
            if error_mm > _MAX_SILHOUETTE_ERROR_MM:
                raise BadFitError(
                    f"{observation.label} is taken from the side, but its outline is not a face's (silhouette error "
                    f"{error_mm:.2f} mm; the maximum is {_MAX_SILHOUETTE_ERROR_MM} mm). Use a plain background, with "
                    "nothing in front of the nose, lips and chin, or omit the image."
                )
            frontal = initial.views[initial.most_frontal_index]
            view = replace(profile_fit.views[0], expression=frontal.expression)
            views.append(view.with_inverse_depth(frontal.inverse_depth))
            identities.append(profile_fit.identity)
        return FitState(np.mean(identities or [initial.identity], axis=0), tuple(views))

    def _add_view_terms(
        self, equations: NormalEquations, observations: Sequence[ViewObservation], initial: FitState, outlier_mm: float
    ) -> None:
        """Add each view's landmark or silhouette residuals, and its priors around the view in `initial`."""
        fit, frontal_index = equations.fit, initial.most_frontal_index
        for index, (observation, predicted) in enumerate(zip(observations, initial.views, strict=True)):
            if isinstance(observation.features, ProfileSilhouette):
                self._profile.add_residuals(equations, index, observation.features, 1.5 * outlier_mm)
            else:
                weight = 1.0 if index == frontal_index else _SECONDARY_LANDMARK_WEIGHT
                add_landmark_residuals(equations, index, self.landmarks, observation.features, weight)
            if index == frontal_index:
                add_predicted_view_prior(equations, index, predicted)
            else:
                equations.add_inverse_depth_prior(index, predicted.inverse_depth, 0.6 * predicted.default_inverse_depth)
                difference = fit.views[index].expression - fit.views[frontal_index].expression
                std = math.sqrt(_EXPRESSION_DIFFERENCE_STD**2 + 0.05 * difference @ difference)
                equations.add_expression_difference_prior(index, frontal_index, std)

    @cached_property
    def _profile(self) -> ProfileModel:
        return ProfileModel(self.template)

    @cached_property
    def coarse(self) -> PatchGrid:
        """The patch grid of the first iterations."""
        return PatchGrid(self.template, size=192, cell_px=6)

    @cached_property
    def fine(self) -> PatchGrid:
        """The patch grid of the last iterations."""
        return PatchGrid(self.template, size=384, cell_px=8, is_sparse=True)

    @cached_property
    def dense(self) -> PatchGrid:
        """The patch grid for displacement."""
        return PatchGrid(self.template, size=512, cell_px=8)


def _prepare_images(
    grid: PatchGrid, images: Sequence[ImagePyramid], fit: FitState, vertices: dict[int, Floats]
) -> dict[int, SourceImage]:
    """Return the source of each view that has `vertices`, by its index."""
    fitted_images = [(images[index], fit.views[index], points) for index, points in vertices.items()]
    return dict(zip(vertices, map_with_spare_core(grid.prepare_image, fitted_images), strict=True))


def _match_pairs(
    grid: PatchGrid,
    sources: dict[int, SourceImage],
    fit: FitState,
    vertices: dict[int, Floats],
    pairs: _IndexPairs,
    search_radius: int,
    process: Callable[[ViewPair, PatchMatches], Result],
) -> list[tuple[tuple[int, int], Result]]:
    """Unwrap each view once, and return each of `pairs` with `process` of its matches within `search_radius` pixels."""
    run_checkpoint()
    views = map_with_spare_core(
        lambda index: grid.unwrap_view(sources[index], fit.views[index], vertices[index]), sources
    )
    unwrapped = dict(zip(sources, views, strict=True))

    def match_pair(indices: tuple[int, int]) -> tuple[tuple[int, int], Result]:
        pair = {index: unwrapped[index] for index in indices}
        return indices, process(pair, grid.match(pair, search_radius))

    return map_with_spare_core(match_pair, pairs)


def _find_stereo_pairs(fit: FitState) -> _IndexPairs:
    """Return the index pairs of views that are adjacent in azimuth and at most `_MAX_PAIR_DEGREES` apart."""
    directions = [view.pose.camera_in_head / np.linalg.norm(view.pose.camera_in_head) for view in fit.views]
    order = sorted(range(len(directions)), key=lambda index: np.arctan2(directions[index][0], directions[index][2]))
    min_cosine = np.cos(np.radians(_MAX_PAIR_DEGREES))
    return [(a, b) for a, b in itertools.pairwise(order) if directions[a] @ directions[b] > min_cosine]
