"""Learns the metrics of the signature packs that have a cohort."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from rilievo.arrays import Floats
from signature_service.matching.conditions import CONDITION_COUNT
from signature_service.matching.plda import Metric

# An embedding network was trained on more kinds of variation than London has, so its own metric keeps this weight.
_ISOTROPIC_WEIGHT, _MIN_EMBEDDING_VARIANCE = 0.4, 2e-5
# A cosine about the mean embedding would make all people of an unusual group similar. In RMS distances from the mean.
_EMBEDDING_OFFSET = 3.0
# Stronger whitening lowers most impostor scores further, but not those of the most similar people.
_WITHIN_RIDGE, _BETWEEN_SHRINKAGE = 0.003, 0.3
_RENDERED_WEIGHT = 0.5  # of a rendered person in the between-person covariance


@dataclass(frozen=True, eq=False)
class TrainingPerson:
    """The captures of one person."""

    vectors: Floats  # (captures, N + 4), with conditions
    # Subsets of `vectors` by the name of a session. People who share a session were captured in the same conditions.
    sessions: Mapping[str, Floats] = field(default_factory=dict)
    sex: str = ""
    ethnicity: str = ""

    @property
    def features(self) -> Floats:
        """The vectors (captures, N) without their conditions."""
        return self.vectors[:, :-CONDITION_COUNT].astype(np.float64)


def compute_within_covariance(people: Sequence[Floats]) -> Floats:
    """Return the pooled covariance (N, N) of each person's rows (captures, N) about that person's mean."""
    deviations = np.concatenate([rows - rows.mean(axis=0) for rows in people])
    return np.asarray(deviations.T @ deviations / (len(deviations) - len(people)))


def normalize_trace(covariance: Floats) -> Floats:
    """Return `covariance` (N, N) divided by its trace."""
    return np.asarray(covariance / np.trace(covariance))


def learn_embedding_metric(people: Sequence[TrainingPerson]) -> Metric:
    """Return a nearly Euclidean metric that partly whitens the variation by pose, expression and image quality."""
    embeddings = np.concatenate([person.features for person in people])
    centre = embeddings.mean(axis=0)
    variances, axes = np.linalg.eigh(np.cov(embeddings.T))
    axes = axes[:, variances > _MIN_EMBEDDING_VARIANCE]
    within = normalize_trace(compute_within_covariance([person.features @ axes for person in people]))
    variances, within_axes = np.linalg.eigh(within)
    transform = axes @ within_axes / np.sqrt((1 - _ISOTROPIC_WEIGHT) * variances + _ISOTROPIC_WEIGHT / len(within))
    transform /= np.sqrt(np.square((embeddings - centre) @ transform).sum(axis=1).mean())
    # One more axis holds the offset. The reflection spreads it over all coordinates, so that it quantises well.
    transform = np.column_stack([transform, np.zeros(len(transform))])
    rank = transform.shape[1]
    normal = np.eye(rank)[-1] - rank**-0.5
    transform -= 2 * np.outer(transform @ normal, normal) / (normal @ normal)
    return Metric(centre.astype(np.float32), transform.astype(np.float32), _EMBEDDING_OFFSET * rank**-0.5)


def learn_signature_metric(people: Sequence[TrainingPerson], rendered: Sequence[Sequence[TrainingPerson]]) -> Metric:
    """Return a PLDA metric for log indicators, about the mean of the real `people`.

    Args:
        people: Real people.
        rendered: Populations of rendered people. Each is centred separately, since renders differ from photos.
    """
    populations = [[person.features for person in population] for population in (people, *rendered)]
    everybody = [features for population in populations for features in population]
    ridge = np.diag(_WITHIN_RIDGE * np.concatenate(everybody).var(axis=0))
    whitening = np.linalg.inv(np.linalg.cholesky(compute_within_covariance(everybody) + ridge)).T

    means = [np.stack([features.mean(axis=0) for features in population]) for population in populations]
    deviations = np.concatenate([population - population.mean(axis=0) for population in means]) @ whitening
    weights = np.where(np.arange(len(deviations)) < len(people), 1, _RENDERED_WEIGHT)
    variances, axes = np.linalg.eigh((deviations.T * weights) @ deviations / weights.sum())
    variances = (1 - _BETWEEN_SHRINKAGE) * variances + _BETWEEN_SHRINKAGE * variances.mean()
    transform = whitening @ axes * np.sqrt(variances) / (1 + variances)
    return Metric(means[0].mean(axis=0).astype(np.float32), transform.astype(np.float32))
