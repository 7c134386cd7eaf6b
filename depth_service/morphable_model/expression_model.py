"""The part of a face pack from which blendshape weights and gaze are solved."""

from dataclasses import dataclass

import numpy as np

from depth_service.inference.attention import LANDMARK_COUNT
from depth_service.inference.sessions import LandmarkNetwork
from depth_service.morphable_model.model import Anchors
from depth_service.morphable_model.pack_arrays import ANY_LENGTH, read_floats, read_indices
from rilievo.arrays import Array, Floats, Ints
from rilievo.errors import InvalidRequestError
from rilievo.io.packs import Pack
from rilievo.schemas.blendshapes import BLENDSHAPE_COUNT

# Landmark indices. For the eyes, the rows are the subject's left and right.
EYE_CORNERS = np.array([(362, 263), (133, 33)])
UPPER_LIDS, LOWER_LIDS = np.array([(385, 386, 387), (158, 159, 160)]), np.array([(380, 374, 373), (153, 145, 144)])
# The inner margins of the lips, in pairs that coincide when the mouth is closed.
UPPER_LIP, LOWER_LIP = np.array([80, 81, 82, 13, 312, 311, 310]), np.array([88, 178, 87, 14, 317, 402, 318])
# The model starts with these landmarks. The lids close by a rule of their own, so the upper ones are not in the fit.
LEADING_LANDMARKS = np.concatenate([UPPER_LIP, LOWER_LIP, EYE_CORNERS, LOWER_LIDS, UPPER_LIDS], axis=None)
_MAX_LENGTH = 500  # the solvers' matrices grow with its square


@dataclass(frozen=True)
class ExpressionModel:
    """The positions and errors of N landmarks on a face at rest, and a prior on the blendshape weights."""

    landmark_indices: Ints  # (N,) into the 468 landmarks, starting with `LEADING_LANDMARKS`
    anchors: Anchors
    offsets: Floats  # (N, 3) mm from the surface
    noise_mm: Floats  # (N,) standard deviations of the independent errors
    error_modes: Floats  # (N, 3, M) mm: correlated errors of landmarks, identity and pose, for standard normal weights
    covariance: Floats  # (52, 52) second moments of the weights; those with 0 on the diagonal are not in the fit
    eyeball_offset: Floats  # (3,) mm from the midpoint of the left eye's corners to its centre of rotation
    pupil_inset_mm: float  # how much closer the pupils are to each other than the iris landmarks

    @classmethod
    def from_pack(cls, pack: Pack, vertex_count: int, network: LandmarkNetwork) -> "ExpressionModel":
        """Read the model, and raise `InvalidRequestError` if an array or the pack's landmark `network` is invalid."""
        if network != LandmarkNetwork.ATTENTION:
            raise InvalidRequestError("A pack with 'expression_landmarks' must select the attention landmark network.")
        others = read_indices(pack, "expression_landmarks", ANY_LENGTH, upper_bound=LANDMARK_COUNT)
        count = len(LEADING_LANDMARKS) + len(others)
        vertices = read_indices(pack, "expression_anchor_vertices", count, 3, upper_bound=vertex_count)
        modes = read_floats(pack, "expression_error_modes", count, 3, ANY_LENGTH)
        opening = read_indices(pack, "left_eye_opening", ANY_LENGTH, upper_bound=vertex_count)
        if (length := max(len(others), modes.shape[2], len(opening))) > _MAX_LENGTH:
            names = "'expression_landmarks', 'expression_error_modes' and 'left_eye_opening'"
            raise InvalidRequestError(f"The pack's arrays {names} may have {_MAX_LENGTH} entries, not {length}.")
        return cls(
            np.concatenate([LEADING_LANDMARKS, others]),
            Anchors(vertices, read_floats(pack, "expression_anchor_weights", count, 3)),
            read_floats(pack, "expression_offsets", count, 3),
            read_floats(pack, "expression_noise", count).clip(0.01),
            modes,
            _read_covariance(pack),
            read_floats(pack, "eyeball_offset", 3),
            read_floats(pack, "pupil_inset", 1).item(),
        )

    def to_arrays(self) -> dict[str, Array]:
        """Return the arrays that `from_pack` reads."""
        floats = {
            "expression_anchor_weights": self.anchors.weights,
            "expression_offsets": self.offsets,
            "expression_noise": self.noise_mm,
            "expression_error_modes": self.error_modes,
            "blendshape_covariance": self.covariance,
            "eyeball_offset": self.eyeball_offset,
            "pupil_inset": np.array([self.pupil_inset_mm]),
        }
        return {name: values.astype(np.float32) for name, values in floats.items()} | {
            "expression_landmarks": self.landmark_indices[len(LEADING_LANDMARKS) :].astype(np.int32),
            "expression_anchor_vertices": self.anchors.vertices.astype(np.int32),
        }


def _read_covariance(pack: Pack) -> Floats:
    covariance = read_floats(pack, "blendshape_covariance", BLENDSHAPE_COUNT, BLENDSHAPE_COUNT)
    is_solved = covariance.diagonal() > 0
    solved = covariance[is_solved][:, is_solved].astype(float)
    if not (solved.size and np.allclose(solved, solved.T) and np.linalg.eigvalsh(solved)[0] > 1e-8):
        raise InvalidRequestError("The nonzero rows of the pack's 'blendshape_covariance' must be positive definite.")
    return covariance
