"""Fits a gallery's metric and calibration, as a pure function of its people.

A metric scores its own training set differently from unseen people. The calibration therefore uses cross-validation:
people are held out of a fit and then used as non-mated probes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import scipy

from rilievo.arrays import Floats, Ints
from signature_service.matching import plda
from signature_service.matching.frames import Captures, pool_captures
from signature_service.matching.impostors import ImpostorDistribution
from signature_service.matching.plda import Metric, Prior, Scatter, compute_similarity

MIN_CALIBRATED_PEOPLE = 3
MIN_SELF_CALIBRATION_PEOPLE = 30  # with fewer people, a pretrained calibration is more accurate than the gallery's
MAX_CAPTURES = 5  # per person, in the training set
_MAX_TRAINING_PEOPLE, _MAX_TRAINING_VALUES = 2000, 3_000_000
_MAX_FEATURES = 768
# A mismatch is below this quantile of the mated scores, and would also fail a verification at this FMR.
_MISMATCH_FNMR, _MISMATCH_FMR = 1e-5, 0.001
_MAX_FOLDS, _TARGET_HELD_OUT_PEOPLE = 10, 400


def get_training_size(feature_count: int) -> int:
    """Return the maximum size of the training set, which consists of a gallery's first people."""
    return min(_MAX_TRAINING_PEOPLE, _MAX_TRAINING_VALUES // feature_count)


class Scorer(Protocol):
    """The part of a model that scores `Candidates`."""

    @property
    def metric(self) -> Metric:
        """The metric of the candidates' unit vectors."""

    def compute_scores(self, cosines: Floats) -> Floats:
        """Convert `cosines` to scores of the same shape."""


@dataclass(frozen=True)
class Candidates:
    """One probe, and the people as a model compares them with that probe."""

    probe_direction: Floats  # (rank,) unit vector
    directions: Floats  # (people, rank) unit vectors
    offsets: Floats  # (people,) added to the model's scores
    scales: Floats  # (people,) which then divide them

    def compute_scores(self, model: Scorer) -> Floats:
        """Return the score (people,) of the probe against each person."""
        return (model.compute_scores(self.directions @ self.probe_direction) + self.offsets) / self.scales

    def compute_frame_scores(self, model: Scorer, vectors: Floats, indices: Ints) -> Floats:
        """Return the scores (frames, k) of the probe's `vectors` (frames, N) against the people `indices` (k,)."""
        scores = model.compute_scores(model.metric.project(vectors) @ self.directions[indices].T)
        return (scores + self.offsets[indices]) / self.scales[indices]


@dataclass(frozen=True)
class PooledPeople:
    """People who are each represented by one unit vector in `metric`, whatever the probe."""

    metric: Metric
    directions: Floats  # (people, rank)

    def match_probe(self, frames: Floats) -> Candidates:
        """Return the people as they are compared with the probe `frames` (frames, N)."""
        count = len(self.directions)
        return Candidates(self.metric.project_probe(frames), self.directions, np.zeros(count), np.ones(count))


@dataclass(frozen=True)
class GalleryModel:
    """A metric, with the impostor and mated score distributions that were measured in it."""

    metric: Metric
    person_count: int
    impostors: ImpostorDistribution | None  # against the people in the training set
    unseen_impostors: ImpostorDistribution | None = None  # against people enrolled after the training set
    mated_similarities: Sequence[Floats] = ()  # item k: a probe against k + 1 other captures of its person, pooled
    is_pretrained: bool = False  # whether the metric and the calibration are the prior's

    @property
    def is_calibrated(self) -> bool:
        """Whether a score below the threshold is evidence of a non-mated probe."""
        return self.is_pretrained or self.person_count >= MIN_CALIBRATED_PEOPLE

    def project_probe(self, frames: Floats) -> Floats:
        """Return the unit vector (rank,) with which the index is searched for `frames` (frames, N)."""
        return self.metric.project_probe(frames)

    def prepare_people(self, people: Sequence[Captures]) -> PooledPeople:
        """Pool and project `people`, each a sequence of captures (frames, N)."""
        return PooledPeople(self.metric, self.metric.project(np.stack([pool_captures(person) for person in people])))

    def compute_scores(self, cosines: Floats) -> Floats:
        """Convert `cosines` to scores of the same shape, in impostor standard deviations."""
        return compute_similarity(cosines) / (self.impostors.spread if self.impostors else 1)

    def compute_threshold(self, fpir: float, candidate_count: int, *, has_unseen_people: bool = False) -> float | None:
        """Return the threshold score, or None if the model has no impostor distribution.

        Args:
            fpir: Maximum false positive identification rate. It is divided among the comparisons (the union bound).
            candidate_count: Number of people that a probe is compared with. With 1, `fpir` is the FMR.
            has_unseen_people: Whether the gallery has people outside the training set.
        """
        if self.impostors is None:
            return None
        fmr = fpir / max(candidate_count, 1)
        threshold = self.impostors.compute_threshold(fmr)
        if has_unseen_people and self.unseen_impostors:
            threshold = max(threshold, self.unseen_impostors.compute_threshold(fmr))
        return threshold / self.impostors.spread

    def compute_mismatch_threshold(self) -> float | None:
        """Return the score below which a capture is clearly of another person; None without mated scores."""
        if self.impostors is None or not self.mated_similarities:
            return None
        mated = self.mated_similarities[0]
        quantile = scipy.special.stdtrit(len(mated) - 1, _MISMATCH_FNMR)
        lower_bound = mated.mean() + _estimate_predictive_std(mated) * quantile
        return min(float(lower_bound), self.impostors.compute_threshold(_MISMATCH_FMR)) / self.impostors.spread

    def estimate_fnir(self, threshold: float, sample_counts: Sequence[int]) -> float | None:
        """Estimate the fraction of mated probes that score at most `threshold` against their own identity.

        `sample_counts` has one item for each identity. Pooling raises mated scores, so an identity is rated by the
        scores measured with its own count, or else with the highest count measured. None without mated scores.
        """
        if self.impostors is None or not self.mated_similarities:
            return None
        rates = [estimate_cdf(row / self.impostors.spread, threshold) for row in self.mated_similarities]
        return float(np.mean([rates[min(count, len(rates)) - 1] for count in sample_counts or [1]]))


def _estimate_predictive_std(scores: Floats) -> float:
    return max(float(scores.std(ddof=1)), 1e-6) * math.sqrt(1 + 1 / len(scores))


def estimate_cdf(scores: Floats, threshold: float) -> float:
    """Return the larger of the empirical and the Student-t predictive probability of a score <= `threshold`."""
    std = _estimate_predictive_std(scores)
    predicted_fraction = scipy.special.stdtr(len(scores) - 1, (threshold - scores.mean()) / std)
    return max(float(np.mean(scores <= threshold)), float(predicted_fraction))


def fit_gallery_model(people: Sequence[Captures], prior: Prior | None = None) -> GalleryModel:
    """Fit the model of one or more `people`, each a sequence of log indicators (frames, N)."""
    vectors = np.stack([pool_captures(person) for person in people]).astype(np.float32)
    feature_count = vectors.shape[1]
    if feature_count > _MAX_FEATURES:
        return _fit_sketched_model(people, vectors)
    if prior and prior.calibration and len(people) < MIN_SELF_CALIBRATION_PEOPLE:
        return _build_pretrained_model(prior, people, vectors)
    if len(people) == 1:
        identity_metric = Metric(np.zeros(feature_count, np.float32), np.eye(feature_count, dtype=np.float32))
        return GalleryModel(identity_metric, 1, None)
    scatter = Scatter.from_people(people)
    metric = plda.fit_metric(vectors, scatter, prior, len(people))
    if len(people) == 2:  # too few for cross-validation
        # A capture of one frame has cosine 1, which gives the strictest threshold.
        frame_cosines = [np.dot(*metric.project(person[0][[0, -1]])) for person in people]
        impostors = ImpostorDistribution.fit(np.empty(0), 0, feature_count, float(np.mean(frame_cosines)))
        return GalleryModel(metric, 2, impostors)

    training_cosines, unseen_cosines, mated, frame_cosines = [], [], [], []
    fold_count = min(_MAX_FOLDS, len(people))
    for fold in range(min(fold_count, math.ceil(fold_count * _TARGET_HELD_OUT_PEOPLE / len(people)))):
        mask = np.arange(len(people)) % fold_count == fold
        held_out = people[fold::fold_count]
        fold_metric = plda.fit_metric(vectors[~mask], scatter - Scatter.from_people(held_out), prior, len(people))
        captures = [person[index % len(person)] for index, person in enumerate(held_out, fold)]
        probes = np.stack([fold_metric.project_probe(capture) for capture in captures])
        training_cosines.append((probes @ fold_metric.project(vectors[~mask]).T).ravel())
        unseen_cosines.append((probes @ fold_metric.project(vectors[mask]).T)[~np.eye(len(probes), dtype=bool)])
        # A centre that excludes the person would bias their mated cosines upward.
        centred = replace(fold_metric, centre=metric.centre)
        mated += [_compute_mated_cosines(centred, person) for person in held_out if len(person) > 1]
        frame_cosines += [np.dot(*centred.project(person[0][:2])) for person in held_out if len(person[0]) > 1]
    mated_cosine = float(np.mean([cosines[-1] for cosines in mated] or frame_cosines or 0.0))

    def fit_impostors(cosines: Sequence[Floats]) -> ImpostorDistribution | None:
        pairs = compute_similarity(np.concatenate(cosines))
        # Each pair occurs in both orders, and estimating the centre removes one degree of freedom.
        return ImpostorDistribution.fit(pairs, len(pairs) / 2 - 1, feature_count, mated_cosine) if len(pairs) else None

    distributions = fit_impostors(training_cosines), fit_impostors(unseen_cosines)
    return GalleryModel(metric, len(people), *distributions, _group_by_sample_count(mated))


def _compute_mated_cosines(metric: Metric, captures: Captures) -> list[Floats]:
    """Return the cosines between the last capture and the 1, 2, ... captures before it, pooled."""
    probe = metric.project_probe(captures[-1])
    return [probe @ metric.project(pool_captures(captures[-1 - count : -1])) for count in range(1, len(captures))]


def _group_by_sample_count(mated_cosines: Sequence[Sequence[Floats]]) -> list[Floats]:
    """Return `GalleryModel.mated_similarities` from each person's cosines, without counts that too few people have."""
    rows = ([cosines[k] for cosines in mated_cosines if len(cosines) > k] for k in range(MAX_CAPTURES - 1))
    return [compute_similarity(np.array(row)) for row in rows if len(row) >= MIN_CALIBRATED_PEOPLE]


def _build_pretrained_model(prior: Prior, people: Sequence[Captures], vectors: Floats) -> GalleryModel:
    """Return the prior's model. The gallery's impostor pairs can only make it stricter, as when they are relatives."""
    metric, calibration = prior.calibrated_metric, prior.calibration
    assert calibration
    directions = metric.project(vectors)
    pairs = compute_similarity(directions @ directions.T)[np.triu_indices(len(vectors), 1)]
    impostors = calibration.impostors.update(pairs)
    mated = _group_by_sample_count([_compute_mated_cosines(metric, person) for person in people if len(person) > 1])
    mated = mated or [calibration.mated_score_quantiles]
    return GalleryModel(metric, len(vectors), impostors, mated_similarities=mated, is_pretrained=True)


def _fit_sketched_model(people: Sequence[Captures], vectors: Floats) -> GalleryModel:
    """Fit a model on a count sketch of the features, since a covariance of thousands of triangles is too large."""
    feature_count, centre = vectors.shape[1], vectors.mean(axis=0)
    examples = np.concatenate([person[0] for person in people[:50]]).astype(np.float32)
    scales = plda.estimate_shrunk_variances(examples - examples.mean(axis=0), len(examples)) ** -0.5
    rng = np.random.default_rng(0)
    weights = (rng.choice([-1, 1], feature_count) * scales / scales.mean()).astype(np.float32)
    columns = rng.permutation(feature_count) % _MAX_FEATURES
    sketch = scipy.sparse.csr_array((weights, (np.arange(feature_count), columns)))
    origin = centre if len(people) > 1 else np.zeros_like(centre)
    model = fit_gallery_model([[(capture - origin) @ sketch for capture in person] for person in people])
    return replace(model, metric=Metric(origin, sketch @ model.metric.transform))
