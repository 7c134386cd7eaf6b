"""Gauss-Newton normal equations over one identity and any number of views."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from depth_service.fitting import systems
from depth_service.fitting.view import ViewParameters
from depth_service.fitting.view_vectors import EXPRESSION
from depth_service.morphable_model.model import LinearShapeModel
from rilievo.arrays import Floats
from rilievo.errors import BadFitError


@dataclass(frozen=True)
class FitState:
    """The current estimate: (K,) identity coefficients shared by all views, and each view's parameters."""

    identity: Floats
    views: tuple[ViewParameters, ...]

    @classmethod
    def from_arrays(cls, identity: Floats, views: Floats, *, is_finite: bool) -> "FitState":
        """Return the inverse of `to_arrays` after a kernel's step. Raise `BadFitError` unless that `is_finite`."""
        if not is_finite:
            raise BadFitError("The face fit has no finite solution. Use a clear photo, taken from the front.")
        return cls(identity, tuple(map(ViewParameters.from_vector, views)))

    def to_arrays(self) -> tuple[Floats, Floats]:
        """Return new float64 arrays for a kernel: the identity, and a row for each view's vector."""
        return np.array(self.identity, float), np.array([view.vector for view in self.views])

    @property
    def most_frontal_index(self) -> int:
        """The index of the view whose face points most directly at the camera."""
        return int(np.argmin([view.rotation[2, 2] for view in self.views]))

    def pad_components(self, points: LinearShapeModel) -> "FitState":
        """Return this state with its coefficients zero-padded to the component counts of `points`."""
        views = (replace(view, expression=_pad_zeros(view.expression, points.expression_count)) for view in self.views)
        return FitState(_pad_zeros(self.identity, points.identity_count), tuple(views))


@dataclass(frozen=True)
class IdentityPrior:
    """A normal distribution of the identity coefficients, with a (K,) mean and a (K, K) precision matrix."""

    mean: Floats
    precision: Floats

    @classmethod
    @cache
    def get_standard_normal(cls, component_count: int) -> "IdentityPrior":
        """Return the cached prior with zero mean and unit covariance."""
        return cls(np.zeros(component_count), np.eye(component_count))

    def to_arrays(self) -> tuple[Floats, Floats]:
        """Return the mean and the precision with one dtype and layout, so that numba compiles a kernel only once."""
        return np.ascontiguousarray(self.mean, float), np.ascontiguousarray(self.precision, float)


def _pad_zeros(values: Floats, length: int) -> Floats:
    return np.concatenate([values, np.zeros(length - len(values))])


class NormalEquations:
    """Accumulates the linear system of one Gauss-Newton step from the state `fit`, starting with `identity_prior`."""

    def __init__(self, fit: FitState, identity_prior: IdentityPrior) -> None:
        self.fit, self.system = fit, systems.create_system(*fit.to_arrays(), *identity_prior.to_arrays())

    def add_residuals(self, views: Sequence[int], jacobian: Floats, residuals: Floats) -> None:
        """Add least-squares terms.

        Args:
            views: Indices of the views on which the residuals depend.
            jacobian: (M, P), with the columns of `ViewParameters.linearize` for the first of `views`, and then the pose
                and expression columns of each other one.
            residuals: (M,) in standard deviations.
        """
        rows = np.empty((len(jacobian), jacobian.shape[1] + 1), np.float32)
        rows[:, :-1], rows[:, -1] = jacobian, residuals
        systems.add_rows(self.system, np.array(views, np.int64), rows)

    def add_expression_prior(self, view: int, std: float) -> None:
        """Add an isotropic, zero-mean Gaussian prior on the expression coefficients of the view at index `view`."""
        systems.add_expression_prior(self.system, view, float(std), np.zeros(0), -1)

    def add_expression_difference_prior(self, first: int, second: int, std: float) -> None:
        """Add a zero-mean Gaussian prior on the difference between the expressions of two views, given by index."""
        for view, other in ((first, second), (second, first)):
            systems.add_expression_prior(self.system, view, float(std), self.system[2][other, EXPRESSION:], other)

    def add_inverse_depth_prior(self, view: int, mean: float, std: float) -> None:
        """Add a Gaussian prior on the inverse depth, in 1/m, of the view at index `view`."""
        systems.add_inverse_depth_prior(self.system, view, float(mean), float(std))

    def solve(self) -> FitState:
        """Return the state after the step. Call it once. Raises `BadFitError` if the system has no finite solution."""
        return FitState.from_arrays(*self.system[1:], is_finite=systems.solve_system(self.system))
