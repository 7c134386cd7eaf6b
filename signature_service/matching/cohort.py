"""Scores photos and videos in a pretrained metric, normalised against a cohort.

A score is the logarithm of a ratio: the distance from the probe and from the person to their nearest impostors,
divided by their distance from each other. Unlike a distance, the ratio has about the same impostor distribution in a
group of similar people as in a mixed population. The impostors are a synthetic cohort and the gallery's own people.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import scipy
from pydantic import BaseModel

from rilievo.arrays import Floats, Ints
from signature_service.matching.conditions import compute_factors, get_conditions
from signature_service.matching.frames import Captures, pool_captures
from signature_service.matching.model import MIN_CALIBRATED_PEOPLE, Candidates, estimate_cdf
from signature_service.matching.plda import Metric, normalize_vectors

MAX_SCORED_SAMPLES = 32  # of each person, the newest
MAX_NEIGHBOURS = 256  # the gallery's first people
_MAX_MATED_PEOPLE = 30
_MIN_SQUARED_DISTANCE = 1e-5
_MIN_STD_RATIO = 0.5  # to that of two sharp frontal photos; it limits the extrapolation to uncalibrated conditions
# The nearest impostors are this fraction of the cohort, and of the gallery's people.
_COHORT_FRACTION, _GALLERY_FRACTION, _MIN_GALLERY_COUNT = 0.04, 0.08, 3
# Limits the effect of a person who is enrolled under several names. In log distance, for each nearest impostor.
_MAX_NEIGHBOUR_EFFECT = 0.25
# The thresholds were calibrated without a gallery. In a larger one, a probe's look-alike usually has other near
# impostors, who lower its score, so only this fraction of the comparisons counts.
_UNDISCOUNTED_COMPARISONS, _COMPARISON_DISCOUNT = 16, 1 / 3
# A sample's weight falls by e for each of these differences in pose, and by e to this power if it has no detail.
_POSE_SCALE_DEGREES, _QUALITY_EXPONENT = 20, 3


class CohortParameters(BaseModel, frozen=True):
    """The scalar results of a calibration. The field names are keys in the manifests of signature packs."""

    local_dimension: float  # the number of impostors within a small distance grows as this power of the distance
    max_log_radius: float  # a face far from the cohort is of an unknown group, which may not be sparse
    max_norm: float  # in the metric; faces farther from its centre resemble each other, so their radii are reduced
    mean_weights: list[float]  # of `compute_pair_terms`, in the mean of the impostors' log ratios
    std_weights: list[float]  # the same for their standard deviation
    extra_comparisons: float  # in the threshold of one person, who cannot reveal an unknown group of similar people
    mismatch_threshold: float

    def predict_impostors(self, terms: Floats) -> tuple[Floats, Floats]:
        """Return the mean and the standard deviation (...) of the impostors' log ratios for `terms` (..., 7)."""
        return terms @ self.mean_weights, np.maximum(terms @ self.std_weights, _MIN_STD_RATIO * self.std_weights[0])


@dataclass(frozen=True)
class CohortPrior:
    """The contents of a signature pack that has a cohort."""

    name: str
    metric: Metric
    cohort: Floats  # (K, rank) unit vectors of synthetic people
    parameters: CohortParameters
    thresholds: Floats  # (T,) the score for an FMR of e to the power of minus the index
    mated_scores: Floats  # quantiles for two captures of one person

    def remove_norm_limit(self) -> "CohortPrior":
        """Return the prior of the mismatch check: that a face is atypical is no evidence of another person."""
        return replace(self, parameters=self.parameters.model_copy(update={"max_norm": np.inf}))


@dataclass(frozen=True)
class Templates:
    """Weighted means of frames, one for each person or probe."""

    directions: Floats  # (k, rank) unit vectors
    log_radii: Floats  # (k,) of the distance to the nearest impostors
    factors: Floats  # (k, 3) from `compute_factors`
    variances: Floats  # (k,) of the frames about `directions`


@dataclass(frozen=True)
class SampleSet:
    """The projected frames of k people, in the order of the people."""

    model: "CohortModel"
    starts: Ints  # (k,) each person's first row
    directions: Floats  # (rows, rank)
    log_radii: Floats  # (rows,)
    poses: Floats  # (rows, 2) yaw and pitch in degrees
    factors: Floats  # (rows, 3)
    weights: Floats  # (rows,) by quality

    def pool_frames(self, pose: Floats | None = None) -> Templates:
        """Average each person's frames, preferring those of good quality and those near `pose` (2,)."""
        weights = self.weights
        if pose is not None:
            weights = weights * np.exp(-np.linalg.norm(self.poses - pose, axis=1) / _POSE_SCALE_DEGREES)
        columns = np.column_stack([np.ones_like(weights), self.log_radii, self.factors, self.directions])
        sums = np.add.reduceat(weights[:, None] * columns, self.starts)
        log_radii, factors, means = np.split(sums[:, 1:] / sums[:, :1], [1, 1 + self.factors.shape[1]], axis=1)
        return Templates(normalize_vectors(means), log_radii[:, 0], factors, 1 - np.square(means).sum(axis=1))

    def match_probe(self, frames: Floats) -> Candidates:
        """Return the people as they are compared with the probe `frames` (frames, N + 4)."""
        probe_frames, parameters = self.model.prepare_people([[frames]]), self.model.prior.parameters
        probe, people = probe_frames.pool_frames(), self.pool_frames(probe_frames.poses.mean(axis=0))
        means, stds = parameters.predict_impostors(compute_pair_terms(probe, people)[0])
        offsets = (probe.log_radii + people.log_radii) / 2 - means
        return Candidates(probe.directions[0], people.directions, offsets, stds)


def compute_pair_terms(probes: Templates, people: Templates) -> Floats:
    """Return the properties (probes, people, 7) of each pair that shift impostor scores, starting with a constant.

    For example, two blurred faces are nearer than two sharp ones, and so are two faces that are turned the same way.
    """
    first, second = probes.factors[:, None], people.factors[None]
    variances = (probes.variances[:, None] + people.variances)[..., None]
    return np.concatenate([np.ones_like(variances), variances, first * second, (first + second)[..., ::2]], axis=2)


def compute_log_distances(cosines: Floats) -> Floats:
    """Return the logarithm of the distance between unit vectors with these `cosines`."""
    log_distances: Floats = 0.5 * np.log(np.maximum(2 - 2 * cosines, _MIN_SQUARED_DISTANCE))
    return log_distances


def compute_cohort_log_radii(directions: Floats, cohort: Floats) -> Floats:
    """Return the mean log distance (k,) from `directions` (k, rank) to the nearest members of `cohort` (K, rank)."""
    count = _count_nearest(len(cohort))
    log_radii: Floats = compute_log_distances(np.partition(directions @ cohort.T, -count)[:, -count:]).mean(axis=1)
    return log_radii


def _count_nearest(cohort_size: int) -> int:
    return max(1, round(_COHORT_FRACTION * cohort_size))


def _compute_mean_log_quantile(nearest_count: int, total_count: int) -> float:
    """Return the expected logarithm of the quantile of the `nearest_count` smallest of `total_count` distances."""
    digamma = scipy.special.digamma
    return float(digamma(np.arange(1, nearest_count + 1)).mean() - digamma(total_count + 1))


@dataclass(frozen=True)
class CohortModel:
    """A `CohortPrior` with a gallery's own people as further impostors. Its interface is that of `GalleryModel`."""

    prior: CohortPrior
    person_count: int
    neighbours: Floats  # (at most MAX_NEIGHBOURS, rank) unit vectors
    mated_scores: Floats = field(default_factory=lambda: np.empty(0))  # of the gallery's own people
    is_pretrained = is_calibrated = True

    @classmethod
    def fit(cls, people: Sequence[Captures], prior: CohortPrior) -> "CohortModel":
        """Return the model of one or more `people`, each a sequence of captures (frames, N + 4)."""
        pooled = np.stack([pool_captures(person) for person in people[:MAX_NEIGHBOURS]])
        model = cls(prior, len(people), prior.metric.project(pooled))
        repeated = [person for person in people if len(person) > 1][:_MAX_MATED_PEOPLE]
        if len(repeated) < MIN_CALIBRATED_PEOPLE:
            return model
        candidates = (model.prepare_people([person[:-1]]).match_probe(person[-1]) for person in repeated)
        return replace(model, mated_scores=np.concatenate([pair.compute_scores(model) for pair in candidates]))

    @property
    def metric(self) -> Metric:
        """The pretrained metric."""
        return self.prior.metric

    def project_probe(self, frames: Floats) -> Floats:
        """Return the unit vector (rank,) with which the index is searched for `frames` (frames, N + 4)."""
        return self.metric.project(pool_captures([frames]))

    def prepare_people(self, people: Sequence[Captures]) -> SampleSet:
        """Project the frames of `people`, each a sequence of captures (frames, N + 4)."""
        people = [person[-MAX_SCORED_SAMPLES:] for person in people]
        captures = [capture for person in people for capture in person]
        vectors, lengths = np.concatenate(captures), np.array([len(capture) for capture in captures])
        points, conditions = self.metric.transform_vectors(vectors), get_conditions(vectors, len(self.metric.centre))
        directions, factors = normalize_vectors(points), compute_factors(conditions)
        excess_norms = np.maximum(np.linalg.norm(points, axis=1) / self.prior.parameters.max_norm, 1)
        log_radii = self._compute_log_radii(directions) - np.log(excess_norms)
        # The frames of one capture share much of their error, so its weight grows only as the root of their number.
        weights = (np.exp(-_QUALITY_EXPONENT * factors[:, 0]) / np.repeat(np.sqrt(lengths), lengths)).astype(np.float32)
        starts = np.cumsum([0, *(sum(map(len, person)) for person in people[:-1])])
        return SampleSet(self, starts, directions, log_radii, conditions[:, :2], factors, weights)

    def _compute_log_radii(self, directions: Floats) -> Floats:
        """Return the log distances (k,) to the nearest impostors. The gallery's people can only decrease them."""
        cohort, parameters, other_count = self.prior.cohort, self.prior.parameters, len(self.neighbours) - 1
        log_radii: Floats = np.minimum(compute_cohort_log_radii(directions, cohort), parameters.max_log_radius)
        if other_count < 1:
            return log_radii
        count = min(other_count, max(_MIN_GALLERY_COUNT, round(_GALLERY_FRACTION * other_count)))
        # The nearest person is skipped, because it may be the same person.
        nearest = compute_log_distances(np.sort(directions @ self.neighbours.T)[:, -1 - count : -1])
        lower_bounds = np.maximum(
            nearest[:, 0], log_radii - _MAX_NEIGHBOUR_EFFECT * (min(count, _MIN_GALLERY_COUNT) - 1)
        )
        observed = np.maximum(nearest, lower_bounds[:, None] - _MAX_NEIGHBOUR_EFFECT).mean(axis=1)
        cohort_quantile = _compute_mean_log_quantile(_count_nearest(len(cohort)), len(cohort))
        observed += (cohort_quantile - _compute_mean_log_quantile(count, other_count)) / parameters.local_dimension
        return np.asarray(log_radii + np.minimum(observed - log_radii, 0) * other_count / (other_count + 1))

    def compute_scores(self, cosines: Floats) -> Floats:
        """Convert `cosines` to negative log distances, which `Candidates` standardises."""
        return -compute_log_distances(cosines.astype(np.float64))

    def compute_threshold(self, fpir: float, candidate_count: int, *, has_unseen_people: bool = False) -> float:
        """Return the threshold score for `fpir`, which is divided among `candidate_count` comparisons.

        The metric was trained on none of the gallery's people, so `has_unseen_people` has no effect.
        """
        thresholds = self.prior.thresholds
        count = min(max(candidate_count, 1), max(_UNDISCOUNTED_COMPARISONS, _COMPARISON_DISCOUNT * candidate_count))
        fmr = fpir / (count + self.prior.parameters.extra_comparisons / self.person_count)
        return float(np.interp(-np.log(fmr), np.arange(len(thresholds)), thresholds))

    def compute_mismatch_threshold(self) -> float:
        """Return the score below which a capture is clearly of another person, in `fit_mismatch_model`."""
        return self.prior.parameters.mismatch_threshold

    def estimate_fnir(self, threshold: float, sample_counts: Sequence[int]) -> float:
        """Estimate the fraction of mated probes that score at most `threshold`, whatever the `sample_counts`."""
        if len(self.mated_scores):
            return estimate_cdf(self.mated_scores, threshold)
        return float(np.mean(self.prior.mated_scores <= threshold))
