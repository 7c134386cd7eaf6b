"""Completes a fitted face to the points of a whole head, and carries the morph targets over to them."""

from dataclasses import dataclass

import numpy as np
import scipy

from depth_service.head.eyes import Eyeballs
from depth_service.head.model import HeadModel
from rilievo.arrays import Floats
from rilievo.schemas.blendshapes import BLENDSHAPE_COUNT, BLENDSHAPE_NAMES

# The loop on which the lips touch, and the fraction of the gap there by which each loop moves to close it.
LIP_CONTACT_LOOP = 8
_LIP_FALLOFF = (0, 0, 0.1, 0.25, 0.5, 0.75, 0.9, 1, 1, 1, 0.5)
_LIP_OVERLAP_MM = 0.2
# The face's surface barely shows these, so a solution from its vertices leaves them at 0.
_UNOBSERVED_PREFIXES = ("eyeLook", "mouthClose", "tongueOut")
_SPARSITY_MM = 5.0


@dataclass(frozen=True)
class HeadShape:
    """One person's neutral head."""

    model: HeadModel
    points: Floats  # (P, 3) float32 head-frame mm
    eyeballs: Eyeballs

    @classmethod
    def from_face(cls, model: HeadModel, face: Floats) -> "HeadShape":
        """Regress the head from the neutral (face vertices, 3) `face`, which it contains unchanged."""
        coefficients = model.regression @ (face - model.face_mean).astype(np.float32).ravel()
        points = model.mean + np.tensordot(coefficients, model.identity, 1)
        offsets = model.extend_offsets((face - points[: len(face)]).astype(np.float32))
        # The face's triangles are coarser than the loops, and would make the lids' margins wavy.
        offsets[model.lids] = scipy.ndimage.gaussian_filter1d(offsets[model.lids], 1.0, axis=2, mode="wrap")
        points += offsets
        points[model.lips] += compute_lip_closure(points[model.lips])
        eyeballs = Eyeballs.fit(model, points)
        points[model.lids] = eyeballs.conform_lids(points[model.lids])
        points[model.eyeballs] = eyeballs.compute_points(model, np.zeros(BLENDSHAPE_COUNT))
        return cls(model, points, eyeballs)

    def compute_targets(self, scale: float = 1.0) -> Floats:
        """Return this person's (52, V, 3) morph targets for the head's mesh, in mm times `scale`."""
        model = self.model
        targets = model.vertex_targets * np.float32(scale)
        targets[:, model.vertex_indices[model.lids]] = scale * self.eyeballs.adapt_lid_targets(model, self.points)
        return targets

    def compute_expressive_points(self, weights: Floats, face: Floats) -> Floats:
        """Return the (P, 3) points for (52,) `weights`, corrected so that they contain the expressive `face`."""
        model = self.model
        active = np.flatnonzero(weights)
        points = self.points + np.tensordot(weights[active].astype(np.float32), model.targets[active], 1)
        lid_targets = self.eyeballs.adapt_lid_targets(model, self.points)
        points[model.lids] = self.points[model.lids] + np.tensordot(weights, lid_targets, 1)
        corrections = model.extend_offsets((face - points[: len(face)]).astype(np.float32))
        # The face covers its openings, so it says less about the lids' margins and the teeth than the weights do.
        corrections[model.lids] *= np.linspace(1, -1, model.lids.shape[1]).clip(0)[:, None, None]
        corrections[model.eyeballs.min() :] = 0
        points += corrections
        points[model.lids] = self.eyeballs.conform_lids(points[model.lids])
        points[model.eyeballs] = self.eyeballs.compute_points(model, weights)
        return np.asarray(points)


def compute_lip_closure(lips: Floats) -> Floats:
    """Return the (R, C, 3) vertical offsets in mm that make the mouth's (R, C, 3) loops `lips` touch."""
    columns, heights_mm = np.arange(lips.shape[1]), lips[LIP_CONTACT_LOOP, :, 1]
    # The column opposite a mouth corner is the corner itself.
    sides = np.cos(2 * np.pi * columns / len(columns)).round(6)
    gaps_mm = heights_mm[(len(columns) // 2 - columns) % len(columns)] - heights_mm - _LIP_OVERLAP_MM * np.sign(sides)
    falloff = np.r_[_LIP_FALLOFF, np.zeros(len(lips) - len(_LIP_FALLOFF))]
    return np.asarray(np.outer(falloff, gaps_mm / 2)[..., None] * (0, 1, 0))


def compute_face_targets(model: HeadModel, face: Floats) -> Floats:
    """Return the (52, face vertices, 3) morph targets in mm of the neutral `face` alone."""
    coefficients = model.face_eyelids.compute_corrective_matrix(face).astype(np.float32)
    return np.asarray(model.face_targets + np.tensordot(coefficients, model.face_eyelids.correctives, 1))


def solve_weights(model: HeadModel, expressions: Floats, coefficients: Floats) -> Floats:
    """Return sparse (T, 52) weights from 0 to 1, for the fit of a pack without blendshapes.

    The face's offsets in mm are the (K, face vertices, 3) `expressions`, weighted by the (T, K) `coefficients`.
    """
    indices = [index for index, name in enumerate(BLENDSHAPE_NAMES) if not name.startswith(_UNOBSERVED_PREFIXES)]
    basis = model.face_targets[indices].reshape(len(indices), -1)
    gram = (basis @ basis.T).astype(float) + np.eye(len(indices))
    products = expressions.reshape(len(expressions), -1).astype(np.float32) @ basis.T
    # On non-negative weights, the L1 penalty is linear.
    right_sides = coefficients @ products - _SPARSITY_MM * np.sqrt(gram.diagonal())
    factor, weights = np.linalg.cholesky(gram), np.zeros((len(coefficients), BLENDSHAPE_COUNT), np.float32)
    for row, right_side in zip(weights, np.linalg.solve(factor, right_sides.T).T, strict=True):
        row[indices] = scipy.optimize.nnls(factor.T, right_side)[0].clip(0, 1)
    return weights
