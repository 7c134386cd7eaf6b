"""Models the distribution of impostor similarities, and derives the threshold for a false match rate (FMR)."""

import math
from dataclasses import dataclass, replace

import numpy as np
import scipy

from rilievo.arrays import Floats

# An unbiased threshold exceeds the target rate in half of all galleries. Dividing the rate makes it hold in nearly all.
_SAFETY_FACTOR = 4.0
# The prior: faces vary in this many dimensions, with the weight of this many observed pairs.
_PRIOR_DIMENSIONS, _PRIOR_DOF = 25, 10
_MIN_DIMENSIONS = 8
_MIN_SKEW_DOF, _MIN_TAIL_DOF, _TAIL_PAIRS = 60, 2500, 100
_NORMAL_MEDIAN = 0.6745  # of the absolute value of a standard normal


@dataclass(frozen=True)
class ImpostorDistribution:
    """Impostor similarities: a skewed Student-t body and, given enough pairs, an exponential tail.

    The field names are keys in the manifests of signature packs, so they cannot change.

    Attributes:
        spread: Standard deviation of the body, in Fisher's z.
        dof: Degrees of freedom of the body.
        skew: Skewness of the body.
        tail_start: Similarity at which the tail starts.
        tail_share: Fraction of pairs above `tail_start`; 0 if there is no tail.
        tail_length: Scale parameter of the tail.
    """

    spread: float
    dof: float
    skew: float = 0.0
    tail_start: float = 0.0
    tail_share: float = 0.0
    tail_length: float = 0.0

    @classmethod
    def fit(cls, similarities: Floats, dof: float, feature_count: int, mated_cosine: float) -> "ImpostorDistribution":
        """Estimate the distribution from observed impostor pairs.

        Args:
            similarities: Fisher's z of each pair, (pairs,).
            dof: Effective number of independent pairs.
            feature_count: Length N of the compared vectors.
            mated_cosine: Mean cosine between two observations of one person.
        """
        # Noise adds dimensions. A nearly noise-free fitter may be a low-dimensional model.
        prior_variance = max(1 / _PRIOR_DIMENSIONS, mated_cosine**4 / _MIN_DIMENSIONS) + 1 / feature_count
        observed = _estimate_variance(similarities) if dof else 0.0
        variance = (_PRIOR_DOF * prior_variance + dof * observed) / (_PRIOR_DOF + dof)
        # Both the uncertainty of the variance and a low dimension make the tail heavier.
        body = cls(math.sqrt(variance), 1 / (1 / (_PRIOR_DOF + dof) + variance / 3))
        if dof >= _MIN_SKEW_DOF:
            body = replace(body, skew=_estimate_skewness(similarities / body.spread, dof))
        if dof < _MIN_TAIL_DOF:
            return body
        # Relatives and similar faces lengthen a real population's tail. The median is robust to duplicate enrolments.
        tail = np.sort(np.partition(similarities, -_TAIL_PAIRS)[-_TAIL_PAIRS:])
        scale = float(np.median(tail) - tail[0]) / math.log(2)
        fraction = _TAIL_PAIRS / len(similarities)
        return replace(body, tail_start=float(tail[0]), tail_share=fraction, tail_length=scale)

    def update(self, similarities: Floats) -> "ImpostorDistribution":
        """Return this distribution, widened if the impostor `similarities` (pairs,) have a greater variance."""
        if not (pair_count := len(similarities)):
            return self
        observed = _estimate_variance(similarities)
        variance = (_PRIOR_DOF * self.spread**2 + pair_count * observed) / (_PRIOR_DOF + pair_count)
        return replace(self, spread=max(self.spread, math.sqrt(variance)))

    def compute_threshold(self, fmr: float) -> float:
        """Return the similarity at which the FMR is at most `fmr`."""
        probability = fmr / _SAFETY_FACTOR
        skew_correction = self.skew * _compute_skewness_coefficient(probability)
        body = self.spread * float(skew_correction - scipy.special.stdtrit(self.dof, probability))
        if probability >= self.tail_share:
            return body
        return max(body, self.tail_start + self.tail_length * math.log(self.tail_share / probability))


def _estimate_variance(similarities: Floats) -> float:
    """Return the variance about zero. Values are clipped, since a duplicate enrolment is an extreme outlier."""
    magnitudes = np.abs(similarities)
    limit = max(5 * float(np.median(magnitudes)) / _NORMAL_MEDIAN, 3 * _PRIOR_DIMENSIONS**-0.5)
    return float(np.mean(np.minimum(magnitudes, limit) ** 2))


def _estimate_skewness(standardised: Floats, dof: float) -> float:
    """Estimate the skewness from the top percentile. It is large for a low-rank fitter or a clustered population."""
    probability = max(0.01, 3 / dof)
    excess = float(np.quantile(standardised, 1 - probability) + scipy.special.ndtri(probability))
    return max(excess, 0) / _compute_skewness_coefficient(probability) * dof / (dof + _MIN_SKEW_DOF)


def _compute_skewness_coefficient(probability: float) -> float:
    """Return the displacement of the upper `probability` quantile per unit of skewness (Cornish-Fisher expansion)."""
    return (float(scipy.special.ndtri(probability)) ** 2 - 1) / 6
