"""Probabilistic linear discriminant analysis (PLDA): a linear transform under which captures are compared by cosine.

Log indicators are whitened by the within-person covariance, and each direction is then weighted by the between-person
variance along it. Every estimate is shrunk toward a diagonal matrix or a prior, so the same code handles two people and
thousands.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy

from rilievo.arrays import Floats
from signature_service.matching.frames import Captures
from signature_service.matching.impostors import ImpostorDistribution

MAX_RANK = 160
_VARIANCE_FLOOR = 1e-7  # the rounding error of stored frames
_MAX_COSINE = 0.9999
# Weights of the substitutes for the within-person covariance, in equivalent repeated captures per feature.
DIAGONAL_PRIOR_WEIGHT, _FRAMES_WEIGHT, _PRIOR_WEIGHT = 0.1, 0.4, 0.4
_PRIOR_DOF, _MAX_PRIOR_PEOPLE = 100, 1000


@dataclass(frozen=True)
class Calibration:
    """The score distributions of one fitter in its prior's metric, measured on people held out of that prior."""

    centre: Floats  # (N,)
    impostors: ImpostorDistribution
    mated_score_quantiles: Floats  # quantiles of the similarity between two captures of one person


@dataclass(frozen=True)
class Prior:
    """Pretrained within-person and between-person covariances of the log indicators of one template."""

    name: str
    within: Floats  # (N, N), the covariance between captures of one person
    between: Floats  # (components, N), whose Gram matrix is the covariance between people
    person_count: int  # the size of its training set
    diagonal_prior_weight: float = DIAGONAL_PRIOR_WEIGHT  # lower for a fitter without per-vertex noise
    calibration: Calibration | None = None  # valid only for the fitter and triangles that it was measured on

    def build_metric(self, centre: Floats) -> "Metric":
        """Return the metric of the prior alone, about `centre` (N,), for a gallery that is too small to train on."""
        return fit_metric(centre[None], Scatter.from_people([[centre[None]]]), self, population_size=0)

    @cached_property
    def calibrated_metric(self) -> "Metric":
        """The metric in which `calibration` was measured."""
        assert self.calibration
        return self.build_metric(self.calibration.centre)


@dataclass(frozen=True)
class Scatter:
    """Within-person scatter matrices and their degrees of freedom. They are additive over disjoint sets of people."""

    frames: Floats  # (N, N), of frames about their capture's mean
    frames_dof: int
    captures: Floats  # (N, N), of captures about their person's mean
    captures_dof: int

    @classmethod
    def from_people(cls, people: Sequence[Captures]) -> "Scatter":
        """Compute the scatter of `people`, each a sequence of log indicators (frames, N)."""
        size = people[0][0].shape[1]
        frames, captures = np.zeros((size, size)), np.zeros((size, size))
        for start in range(0, len(people), 100):
            batch = [[capture.astype(np.float32) for capture in person] for person in people[start : start + 100]]
            frames += _compute_scatter_matrix([capture for person in batch for capture in person])
            means = [np.stack([capture.mean(axis=0) for capture in person]) for person in batch]
            captures += _compute_scatter_matrix(means)
        frames_dof = sum(len(capture) - 1 for person in people for capture in person)
        return cls(frames, frames_dof, captures, sum(len(person) - 1 for person in people))

    def __sub__(self, other: "Scatter") -> "Scatter":
        frames, captures = self.frames - other.frames, self.captures - other.captures
        return Scatter(frames, self.frames_dof - other.frames_dof, captures, self.captures_dof - other.captures_dof)


def _compute_scatter_matrix(groups: Sequence[Floats]) -> Floats:
    deviations = np.concatenate([group - group.mean(axis=0) for group in groups])
    squares: Floats = deviations.T @ deviations
    return squares


@dataclass(frozen=True)
class Metric:
    """An affine map from log indicators or embeddings to the space in which cosines are computed."""

    centre: Floats  # (N,)
    transform: Floats  # (N, rank)
    # Added to every coordinate. The larger it is, the more an angle depends only on the Euclidean distance.
    offset: float = 0.0

    def project(self, vectors: Floats) -> Floats:
        """Return unit vectors (..., rank) for `vectors` (..., N). Further columns are ignored."""
        return normalize_vectors(self.transform_vectors(vectors))

    def transform_vectors(self, vectors: Floats) -> Floats:
        """Return the result of `project` before it is scaled to unit length."""
        return (vectors[..., : len(self.centre)].astype(np.float32) - self.centre) @ self.transform + self.offset

    def project_probe(self, frames: Floats) -> Floats:
        """Return the unit vector (rank,) of log indicators `frames` (frames, N).

        The directions in which the frames vary are attributed to expression, and are suppressed.
        """
        points = self.transform_vectors(frames)
        mean = points.mean(axis=0)
        motion = points - mean
        gram = (motion @ motion.T).astype(np.float64)
        if len(points) > 3 and (total := np.trace(gram)) > 0:
            noise = max(2 * np.linalg.eigvalsh(gram)[len(gram) // 2], 0.02 * total)
            mean -= np.linalg.solve(gram + noise * np.eye(len(gram)), motion @ mean).astype(np.float32) @ motion
        return normalize_vectors(mean)


def normalize_vectors(vectors: Floats) -> Floats:
    """Scale `vectors` (..., rank) to unit length."""
    unit: Floats = vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-20)
    return unit


def compute_similarity(cosines: Floats) -> Floats:
    """Return Fisher's z of `cosines`. For impostors it is nearly normal: mean 0, variance 1 / effective rank."""
    z: Floats = np.arctanh(np.clip(cosines, -_MAX_COSINE, _MAX_COSINE, dtype=np.float64))
    return z


def fit_metric(vectors: Floats, scatter: Scatter, prior: Prior | None, population_size: int) -> Metric:
    """Fit a PLDA metric.

    Args:
        vectors: The pooled captures of each person, (people, N). Without a prior, there must be two or more people.
        scatter: The within-person scatter of the same people.
        prior: Pretrained covariances to shrink toward, if any.
        population_size: Sets the regularisation, which is weaker for more people. A cross-validation fold passes the
            size of the whole training set, so that it is regularised like the final fit.
    """
    person_count, size = vectors.shape
    centre = vectors.mean(axis=0, dtype=np.float32)
    deviations, dof = vectors - centre, person_count - 1
    noise = dof * person_count / (person_count + scatter.captures_dof)  # the within-person part of each eigenvalue
    if prior is not None:
        prior_count = min(prior.person_count, _MAX_PRIOR_PEOPLE)
        deviations = np.concatenate([deviations, prior.between * prior_count**0.5])
        dof, population_size = dof + prior_count, population_size + prior_count
    within = _estimate_within_covariance(deviations, dof, scatter, prior)
    whitening = scipy.linalg.lapack.dtrtri(np.linalg.cholesky(within), lower=True)[0].T.astype(np.float32)
    eigenvalues, axes = _compute_principal_axes(deviations @ whitening)

    signal = np.maximum(eigenvalues - noise, 0)
    isotropic_dof = size * (0.3 + (6 / population_size) ** 2)
    residual = (signal.sum() / dof / size + 1e-6) * isotropic_dof / (dof + isotropic_dof)
    gains, residual_gain = _compute_gain(signal / (dof + isotropic_dof) + residual), _compute_gain(np.array(residual))
    if population_size > 2 * MAX_RANK and size > MAX_RANK and len(gains) >= MAX_RANK:
        transform = whitening @ (axes * gains)[:, -MAX_RANK:]
    else:
        transform = whitening * residual_gain + (whitening @ (axes * (gains - residual_gain))) @ axes.T
    return Metric(centre, np.ascontiguousarray(transform, np.float32))


def _compute_gain(signal_to_noise: Floats) -> Floats:
    """Return the weight that converts a whitened value to the standardised posterior mean of the identity variable."""
    return (np.sqrt(signal_to_noise) / (1 + signal_to_noise)).astype(np.float32)


def _compute_principal_axes(rows: Floats) -> tuple[Floats, Floats]:
    """Return the ascending eigenvalues (k,) and the eigenvectors (N, k) of `rows.T @ rows`.

    The smaller of the two Gram matrices is decomposed.
    """
    if len(rows) >= rows.shape[1]:
        eigenvalues, axes = np.linalg.eigh(rows.T @ rows)
        return eigenvalues, axes
    eigenvalues, eigenvectors = np.linalg.eigh(rows @ rows.T)
    is_nonzero = eigenvalues > 1e-5 * eigenvalues[-1]
    return eigenvalues[is_nonzero], rows.T @ eigenvectors[:, is_nonzero] / np.sqrt(eigenvalues[is_nonzero])


def _estimate_within_covariance(deviations: Floats, dof: int, scatter: Scatter, prior: Prior | None) -> Floats:
    """Estimate the within-person covariance (N, N). Frames of one capture determine its structure but not its scale."""
    size = deviations.shape[1]
    floor = _VARIANCE_FLOOR * np.eye(size)
    estimates = []  # (covariance, degrees of freedom, weight)
    if scatter.frames_dof:
        weight = 1 / (1 / scatter.frames_dof + 1 / (_FRAMES_WEIGHT * size))
        estimates.append((scatter.frames / scatter.frames_dof + floor, scatter.frames_dof, weight))
    if prior is not None:
        estimates.append((prior.within + floor, _PRIOR_DOF, _PRIOR_WEIGHT * size))
    if scatter.captures_dof:
        estimates.append((scatter.captures / scatter.captures_dof + floor, scatter.captures_dof, scatter.captures_dof))

    total = estimate_shrunk_variances(deviations, dof)
    scales = 0.5 * _normalize_variances(total)
    scales += sum(n / (n + 10) * _normalize_variances(np.diag(matrix)) for matrix, n, _ in estimates)
    total_weight = (prior.diagonal_prior_weight if prior else DIAGONAL_PRIOR_WEIGHT) * size
    weighted_sum = np.diag(scales * total_weight)
    for matrix, _, weight in estimates:
        weighted_sum += matrix * (weight / np.mean(np.diag(matrix) / scales))
        total_weight += weight
    # Without repeated captures or a prior, a quarter of the total variance is assumed to be within-person.
    variances = np.diag(estimates[-1][0]) if scatter.captures_dof or prior is not None else total / 4
    covariance: Floats = weighted_sum * (np.mean(variances / scales) / total_weight)
    return covariance


def estimate_shrunk_variances(deviations: Floats, dof: int) -> Floats:
    """Return the column variances (N,) of centred data `deviations` (rows, N) with `dof` degrees of freedom.

    They are shrunk toward their mean, so that none is small by chance.
    """
    squares = np.square(deviations, dtype=np.float64).sum(axis=0)
    variances: Floats = (squares + 4 * squares.mean() / dof) / (dof + 4) + _VARIANCE_FLOOR
    return variances


def _normalize_variances(variances: Floats) -> Floats:
    """Return `variances` (N,), floored and divided by their geometric mean."""
    floored = np.maximum(variances, 1e-3 * variances.mean())
    relative: Floats = floored / np.exp(np.log(floored).mean())
    return relative
