"""Builds a signature pack with a metric, a synthetic cohort and a calibration. It contains no real person's vector."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np

from rilievo.arrays import Array, Floats, Mask
from rilievo.io.packs import write_pack
from rilievo.schemas.models import Manifest
from signature_service.matching.cohort import (
    CohortModel,
    CohortParameters,
    CohortPrior,
    compute_cohort_log_radii,
    compute_log_distances,
    compute_pair_terms,
)
from signature_service.matching.plda import Metric, normalize_vectors
from training.signature_metrics import TrainingPerson, compute_within_covariance, normalize_trace

_COHORT_SIZE = 512
# Prior standard deviations of the mean, and of the effects of sex, ethnicity and their interaction.
_EFFECT_STDS = (10, 3, 1.5, 0.7)
_FOLD_COUNT, _REPEAT_COUNT = 3, 4
# For each held-out person: the number of probes, and the number of samples in each of their templates.
_PROBE_COUNT, _TEMPLATE_SIZES = 16, (1, 1, 1, 1, 1, 1, 1, 1, 2, 3, 3, 6)
_TAIL_EXPECTILE, _TAIL_FRACTION, _THRESHOLD_COUNT = 0.99, 0.02, 36
_MISMATCH_FMR = 0.01  # within one sex and ethnicity; a mixed population has less
# To the median norm. Log indicators are not linear in the shape, and atypical shapes share their quadratic terms.
_MAX_NORM_RATIO = 1.4
_QUANTILES = np.linspace(0.0005, 0.9995, 1000)


@dataclass(frozen=True)
class CohortSettings:
    """The hyperparameters of a kind of features. `CohortParameters` describes those that it shares."""

    learn_metric: Callable[[Sequence[TrainingPerson]], Metric]
    local_dimension: float
    extra_comparisons: float
    mismatch_fnmr: float  # the fraction of mated pairs, of any quality, that may be rejected as a mismatch
    covariance_shrinkage: float  # of the cohort's between-person covariance, toward the within-person one
    radius_quantile: float  # of `max_log_radius` among the training captures
    safety_factor: float  # divides each FMR, for the sampling error of a calibration on few pairs of people


@dataclass(frozen=True)
class Split:
    """One round of the cross-validation."""

    training: Sequence[TrainingPerson]
    held_out: Sequence[TrainingPerson]
    settings: CohortSettings


@dataclass(frozen=True)
class _Pairs:
    """Comparisons of held-out people. Each array has one row for each pair."""

    log_ratios: Floats
    terms: Floats

    @classmethod
    def concatenate(cls, parts: Sequence["_Pairs"]) -> "_Pairs":
        """Return the pairs of all `parts`."""
        return cls(np.concatenate([part.log_ratios for part in parts]), np.concatenate([part.terms for part in parts]))

    def compute_scores(self, parameters: CohortParameters) -> Floats:
        """Return the scores (pairs,) in impostor standard deviations."""
        means, stds = parameters.predict_impostors(self.terms)
        return (self.log_ratios - means) / stds


def train_cohort_prior(
    people: Sequence[TrainingPerson], settings: CohortSettings, name: str = "", splits: Iterable[Split] | None = None
) -> CohortPrior:
    """Learn a metric and a cohort from the real `people`, and calibrate them by cross-validation.

    The thresholds hold for impostors of the same sex, ethnicity and session, who score higher than others.

    Args:
        people: The real people.
        settings: The hyperparameters.
        name: The name of the result.
        splits: The rounds of the cross-validation. The default is random folds of `people`.
    """
    rng, mated_parts, unlimited_parts, impostor_parts = np.random.default_rng(0), [], [], []
    for split in splits or _iter_random_splits(people, settings, rng):
        held_out, prior = split.held_out, _learn_uncalibrated_prior(split.training, split.settings, rng)
        mated_parts.append(_compare_mated(held_out, prior, rng))
        unlimited_parts.append(_compare_mated(held_out, prior.remove_norm_limit(), rng))
        # The norm limit only lowers scores, and it must not relax the threshold of typical faces.
        impostor_parts += _compare_impostors(held_out, prior.remove_norm_limit(), rng)
    mated, unlimited, impostors = map(_Pairs.concatenate, (mated_parts, unlimited_parts, impostor_parts))
    prior = _learn_uncalibrated_prior(people, settings, rng)
    parameters = _fit_impostor_weights(impostors, prior.parameters)
    mated_scores, impostor_scores = mated.compute_scores(parameters), impostors.compute_scores(parameters)
    mismatch_threshold = min(
        np.quantile(unlimited.compute_scores(parameters), settings.mismatch_fnmr),
        np.quantile(impostor_scores, 1 - _MISMATCH_FMR),
    )
    return replace(
        prior,
        name=name,
        parameters=parameters.model_copy(update={"mismatch_threshold": float(mismatch_threshold)}),
        thresholds=_compute_thresholds(impostor_scores, settings.safety_factor),
        mated_scores=np.quantile(mated_scores, _QUANTILES),
    )


def write_cohort_pack(
    prior: CohortPrior, description: str, parameters: Mapping[str, Any], arrays: Mapping[str, Array] | None = None
) -> bytes:
    """Return the pack file of `prior`. `parameters` and `arrays` identify the captures that it applies to."""
    metric = prior.metric
    parameters = {**parameters, "offset": metric.offset, "scoring": prior.parameters.model_dump()}
    arrays = {
        **(arrays or {}),
        "centre": metric.centre,
        "transform": metric.transform,
        "cohort": prior.cohort.astype(np.float16),
        "thresholds": prior.thresholds,
        "repeats": prior.mated_scores.astype(np.float32),
    }
    manifest = Manifest(name=prior.name, kind="signature", description=description, parameters=parameters)
    return write_pack(manifest, arrays)


def _learn_uncalibrated_prior(
    people: Sequence[TrainingPerson], settings: CohortSettings, rng: np.random.Generator
) -> CohortPrior:
    metric = settings.learn_metric(people)
    cohort = _sample_cohort(people, metric, settings.covariance_shrinkage, rng)
    points = metric.transform_vectors(np.concatenate([person.vectors for person in people]))
    log_radii = compute_cohort_log_radii(normalize_vectors(points), cohort)
    parameters = CohortParameters(
        local_dimension=settings.local_dimension,
        max_log_radius=float(np.quantile(log_radii, settings.radius_quantile)),
        max_norm=_MAX_NORM_RATIO * float(np.median(np.linalg.norm(points, axis=1))),
        mean_weights=[],
        std_weights=[],
        extra_comparisons=settings.extra_comparisons,
        mismatch_threshold=0,
    )
    return CohortPrior("", metric, cohort, parameters, np.zeros(0), np.zeros(0))


def _sample_cohort(
    people: Sequence[TrainingPerson], metric: Metric, shrinkage: float, rng: np.random.Generator
) -> Floats:
    """Sample unit vectors (K, rank) from a Gaussian mixture with a component for each sex and ethnicity.

    The components share one covariance, and their means are a ridge regression on sex and ethnicity.
    """
    points = [(person.features - metric.centre) @ metric.transform for person in people]
    means = np.stack([rows.mean(axis=0) for rows in points])
    labels = np.array([("", person.sex, person.ethnicity, f"{person.sex} {person.ethnicity}") for person in people])
    indicators = [column[:, None] == np.unique(column) for column in labels.T]
    design = np.hstack([std * columns for std, columns in zip(_EFFECT_STDS, indicators, strict=True)])
    smoother = design @ np.linalg.solve(design.T @ design + np.eye(design.shape[1]), design.T)
    group_means = smoother @ means
    residuals = (means - group_means) / np.sqrt(1 - np.diag(smoother))[:, None]
    between = residuals.T @ residuals / len(residuals)
    target = np.trace(between) * normalize_trace(compute_within_covariance(points))
    variances, axes = np.linalg.eigh((1 - shrinkage) * between + shrinkage * target)
    # A small group gets more than its share, so that its density is not underestimated.
    probabilities = (indicators[-1] @ indicators[-1].sum(axis=0)) ** -0.5
    centres = group_means[rng.choice(len(people), _COHORT_SIZE, p=probabilities / probabilities.sum())]
    deviations = (rng.standard_normal(centres.shape) * np.sqrt(variances.clip(0))) @ axes.T
    return normalize_vectors(centres + deviations + metric.offset).astype(np.float32)


def _iter_random_splits(
    people: Sequence[TrainingPerson], settings: CohortSettings, rng: np.random.Generator
) -> Iterator[Split]:
    for _ in range(_REPEAT_COUNT):
        for is_held_out in np.arange(_FOLD_COUNT)[:, None] == rng.permutation(len(people)) % _FOLD_COUNT:
            yield Split(list(compress(people, ~is_held_out)), list(compress(people, is_held_out)), settings)


def _compare_mated(people: Sequence[TrainingPerson], prior: CohortPrior, rng: np.random.Generator) -> _Pairs:
    """Compare probes from one half of each person's captures with templates from the other half."""
    probes, samples = zip(*(np.array_split(rng.permutation(person.vectors), 2) for person in people), strict=True)
    return _compare_captures(probes, samples, np.eye(len(people), dtype=bool), prior, rng)


def _compare_impostors(people: Sequence[TrainingPerson], prior: CohortPrior, rng: np.random.Generator) -> list[_Pairs]:
    """Compare different people of the same sex and ethnicity within each session."""
    parts = []
    for session in sorted({session for person in people for session in person.sessions}):
        members = [person for person in people if session in person.sessions]
        groups = np.array([f"{person.sex} {person.ethnicity}" for person in members])
        vectors = [person.sessions[session] for person in members]
        is_compared = (groups[:, None] == groups) & ~np.eye(len(members), dtype=bool)
        parts.append(_compare_captures(vectors, vectors, is_compared, prior, rng))
    return parts


def _compare_captures(
    probes: Sequence[Floats], samples: Sequence[Floats], is_compared: Mask, prior: CohortPrior, rng: np.random.Generator
) -> _Pairs:
    """Compare random rows of `probes[i]` with templates of rows of `samples[j]` wherever `is_compared[i, j]`."""
    probe_captures = [[row] for rows in probes for row in rng.choice(rows, _PROBE_COUNT)[:, None]]
    sample_captures = [list(rng.permutation(rows)[:size, None]) for rows in samples for size in _TEMPLATE_SIZES]
    model = CohortModel(prior, 0, prior.cohort[:0])
    first, second = (model.prepare_people(captures).pool_frames() for captures in (probe_captures, sample_captures))
    log_ratios = (first.log_radii[:, None] + second.log_radii) / 2
    log_ratios -= compute_log_distances(first.directions @ second.directions.T)
    mask = is_compared.repeat(_PROBE_COUNT, axis=0).repeat(len(_TEMPLATE_SIZES), axis=1)
    return _Pairs(log_ratios[mask], compute_pair_terms(first, second)[mask])


def _fit_impostor_weights(impostors: _Pairs, parameters: CohortParameters) -> CohortParameters:
    """Return `parameters` with weights that give impostor scores a mean of 0 and a standard deviation of 1.

    The deviation is made proportional to the distance from the mean to the upper tail, which decides the FPIR.
    """
    mean_weights, tail_weights = (_fit_expectile(impostors, expectile) for expectile in (0.5, _TAIL_EXPECTILE))
    changes = {"mean_weights": mean_weights.tolist(), "std_weights": (tail_weights - mean_weights).tolist()}
    std = impostors.compute_scores(parameters.model_copy(update=changes)).std()
    return parameters.model_copy(update=changes | {"std_weights": (std * (tail_weights - mean_weights)).tolist()})


def _fit_expectile(pairs: _Pairs, expectile: float) -> Floats:
    """Return the weights (T,) with which the terms predict this `expectile` of the log ratios; 0.5 is their mean."""
    terms, values = pairs.terms.astype(np.float64), pairs.log_ratios
    weights: Floats = np.zeros(terms.shape[1])
    for _ in range(10):
        weighted = terms.T * np.where(values > terms @ weights, expectile, 1 - expectile)
        weights = np.linalg.lstsq(weighted @ terms, weighted @ values, rcond=1e-12)[0]
    return weights


def _compute_thresholds(impostor_scores: Floats, safety_factor: float) -> Floats:
    """Return `CohortPrior.thresholds`: the observed quantiles, continued by an exponential tail.

    The tail is exponential because the number of impostors within a small distance is a power of that distance.
    """
    rates = np.exp(-np.arange(_THRESHOLD_COUNT)) / safety_factor
    tail_start = np.quantile(impostor_scores, 1 - _TAIL_FRACTION)
    tail_scale = (impostor_scores[impostor_scores > tail_start] - tail_start).mean()
    tail = tail_start + tail_scale * np.log(_TAIL_FRACTION / rates)
    return np.asarray(np.where(rates < _TAIL_FRACTION, tail, np.quantile(impostor_scores, 1 - rates)))
