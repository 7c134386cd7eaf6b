"""The data in a pack of kind `face`: the morphable model, its landmark anchors and the shape prior's weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from depth_service.inference.attention import LANDMARK_COUNT
from depth_service.inference.sessions import LandmarkNetwork
from depth_service.morphable_model.expression_model import ExpressionModel
from depth_service.morphable_model.model import Anchors, LinearShapeModel, MorphableModel
from depth_service.morphable_model.pack_arrays import ANY_LENGTH, read_floats, read_indices
from depth_service.morphable_model.texture_prior import TexturePrior
from rilievo.arrays import Array, Floats, Ints
from rilievo.errors import InvalidRequestError
from rilievo.io.packs import Pack
from rilievo.schemas.blendshapes import BLENDSHAPE_COUNT

# Landmarks barely constrain the later components.
_LANDMARK_IDENTITY_COUNT, _LANDMARK_EXPRESSION_COUNT = 56, 22
# Landmark errors are correlated, so each standard deviation is multiplied by this factor.
_NOISE_INFLATION = 2.5


@dataclass(frozen=True)
class LandmarkAnchors:
    """The positions on the template of the landmark network's 468 points."""

    anchors: Anchors
    offsets: Floats  # (468, 3) mm from the surface
    noise_mm: Floats  # (468,)
    mirror_indices: Ints  # (468,) the index of each landmark's mirror image
    fitted_indices: Ints  # the landmarks that the fit uses
    network: LandmarkNetwork = LandmarkNetwork.FACE_MESH


@dataclass(frozen=True)
class LandmarkModel:
    """The linear model of the N landmarks that the fit uses."""

    indices: Ints  # (N,) into the 468 landmarks
    points: LinearShapeModel
    normals: Floats  # (N, 3) on the mean face
    noise_mm: Floats  # (N,) standard deviations

    @cached_property
    def arrays(self) -> "LandmarkArrays":
        """The fields in the form that numba kernels take."""
        mean, normals, noise_mm = (
            np.array(a, float, order="C") for a in (self.points.mean, self.normals, self.noise_mm)
        )
        return *self.points.arrays, np.array(self.indices, np.int64), mean, normals, noise_mm


# The float32 mean and basis, the indices, and the float64 mean, normals and noise.
LandmarkArrays = tuple[Floats, Floats, Ints, Floats, Floats, Floats]


@dataclass(frozen=True)
class PriorWeights:
    """The part of a face pack that was learned from photos."""

    networks: Mapping[str, bytes]  # ONNX models named `prior`, `relief` and optionally `content` or `hidden`
    precision: Floats  # (K, K) of the predicted identity coefficients
    landmark_regression: Floats  # (1 + components of the landmark fit, all components): a prior without pixels


@dataclass(frozen=True)
class FacePack:
    """The validated contents of a face pack. It holds no solver and no inference session."""

    name: str
    template: MorphableModel
    landmarks: LandmarkAnchors
    prior_weights: PriorWeights | None = None  # if None, a face is fitted to its landmarks only
    sha256: str = ""
    contour_noise_mm: Floats | None = None  # (V,) for `ContourFitter`; if None, the occluding contour is not fitted
    expression_model: ExpressionModel | None = None  # if None, a fit has no blendshapes, pupils or gaze
    texture_prior: TexturePrior | None = None  # if None, only symmetry and extrapolation fill a texture

    @cached_property
    def landmark_model(self) -> LandmarkModel:
        """The landmark model with only the components that landmarks constrain."""
        return self._build_landmark_model(_LANDMARK_IDENTITY_COUNT, _LANDMARK_EXPRESSION_COUNT)

    @cached_property
    def full_landmark_model(self) -> LandmarkModel:
        """The landmark model with all of the template's components."""
        return self._build_landmark_model(self.template.surface.identity_count, self.template.surface.expression_count)

    def get_labels(self, source: str) -> dict[str, str]:
        """Return the provenance keys of an npz. A gallery pins all three."""
        return {"source": source, "model": self.name, "model_sha256": self.sha256}

    def _build_landmark_model(self, identity_count: int, expression_count: int) -> LandmarkModel:
        surface, indices = self.template.surface, self.landmarks.fitted_indices
        anchors = self.landmarks.anchors[indices]
        counts = min(identity_count, surface.identity_count), min(expression_count, surface.expression_count)
        points = surface.sample_anchors(anchors).truncate(*counts)
        points = LinearShapeModel(points.mean + self.landmarks.offsets[indices], points.basis, points.identity_count)
        normals = anchors.interpolate(self.template.normals)
        return LandmarkModel(indices, points, normals, _NOISE_INFLATION * self.landmarks.noise_mm[indices])

    @classmethod
    def from_pack(cls, pack: Pack) -> "FacePack":
        """Read a pack, and raise `InvalidRequestError` if an array or a network name is invalid."""
        mean = read_floats(pack, "mean", ANY_LENGTH, 3)
        count = len(mean)

        def read_anchors(name: str, point_count: int) -> Anchors:
            vertices = read_indices(pack, f"{name}_vertices", point_count, 3, upper_bound=count)
            return Anchors(vertices, read_floats(pack, f"{name}_weights", point_count, 3))

        identity, expression = (read_floats(pack, name, ANY_LENGTH, count, 3) for name in ("identity", "expression"))
        basis = np.ascontiguousarray(np.concatenate([identity, expression]).transpose(1, 2, 0))
        has_expressions = "expression_landmarks" in pack.arrays
        has_blendshapes = has_expressions or "blendshapes" in pack.arrays
        opening = read_indices(pack, "left_eye_opening", ANY_LENGTH, upper_bound=count) if has_expressions else None
        template = MorphableModel(
            LinearShapeModel(mean, basis, len(identity)),
            read_indices(pack, "triangles", ANY_LENGTH, 3, upper_bound=count),
            read_floats(pack, "uv", count, 2),
            read_indices(pack, "mirror", count, upper_bound=count),
            read_anchors("pupil", 2),
            blendshapes=read_floats(pack, "blendshapes", BLENDSHAPE_COUNT, count, 3) if has_blendshapes else None,
            left_eye_opening=opening,
        )
        landmarks = LandmarkAnchors(
            read_anchors("landmark", LANDMARK_COUNT),
            read_floats(pack, "landmark_offsets", LANDMARK_COUNT, 3),
            read_floats(pack, "landmark_noise", LANDMARK_COUNT).clip(0.01),
            read_indices(pack, "landmark_twins", LANDMARK_COUNT, upper_bound=LANDMARK_COUNT),
            np.unique(read_indices(pack, "landmarks_fitted", ANY_LENGTH, upper_bound=LANDMARK_COUNT)),
            _read_landmark_network(pack),
        )
        weights = _read_prior_weights(pack, len(identity), len(expression)) if pack.networks else None
        contour_mm = read_floats(pack, "contour_noise", count).clip(0.1) if "contour_noise" in pack.arrays else None
        expression_model = ExpressionModel.from_pack(pack, count, landmarks.network) if has_expressions else None
        optional_parts = contour_mm, expression_model, TexturePrior.from_pack(pack)
        return cls(pack.manifest.name, template, landmarks, weights, pack.sha256, *optional_parts)

    def to_arrays(self) -> dict[str, Array]:
        """Return the arrays that `from_pack` reads."""
        template, landmarks = self.template, self.landmarks
        components = np.ascontiguousarray(template.surface.basis.transpose(2, 0, 1), np.float16)
        arrays: dict[str, Array] = {
            "mean": template.surface.mean,
            "identity": components[: template.surface.identity_count],
            "expression": components[template.surface.identity_count :],
            "triangles": template.triangles.astype(np.int32),
            "uv": template.uv,
            "mirror": template.mirror_indices.astype(np.int32),
            "pupil_vertices": template.pupils.vertices,
            "pupil_weights": template.pupils.weights,
            "landmark_vertices": landmarks.anchors.vertices,
            "landmark_weights": landmarks.anchors.weights,
            "landmark_offsets": landmarks.offsets,
            "landmark_noise": landmarks.noise_mm,
            "landmark_twins": landmarks.mirror_indices,
            "landmarks_fitted": landmarks.fitted_indices,
            "landmark_network": np.array([landmarks.network], np.int32),
        }
        if template.blendshapes is not None:
            arrays["blendshapes"] = template.blendshapes.astype(np.float16)
        if self.texture_prior:
            arrays |= self.texture_prior.to_arrays()
        if self.contour_noise_mm is not None:
            arrays["contour_noise"] = self.contour_noise_mm
        if self.expression_model and template.left_eye_opening is not None:
            arrays |= self.expression_model.to_arrays() | {"left_eye_opening": template.left_eye_opening}
        if self.prior_weights:
            arrays["prior_precision"] = self.prior_weights.precision.astype(np.float32)
            arrays["prior_from_fit"] = self.prior_weights.landmark_regression.astype(np.float32)
        return arrays


def _read_landmark_network(pack: Pack) -> LandmarkNetwork:
    if "landmark_network" not in pack.arrays:
        return LandmarkNetwork.FACE_MESH
    return LandmarkNetwork(read_indices(pack, "landmark_network", 1, upper_bound=len(LandmarkNetwork)).item())


def _read_prior_weights(pack: Pack, identity_count: int, expression_count: int) -> PriorWeights:
    if pack.networks.keys() - {"content", "hidden"} != {"prior", "relief"}:
        raise InvalidRequestError("A face pack must have networks prior, relief, optional content or hidden, or none.")
    fitted_count = min(identity_count, _LANDMARK_IDENTITY_COUNT) + min(expression_count, _LANDMARK_EXPRESSION_COUNT)
    precision = read_floats(pack, "prior_precision", identity_count, identity_count)
    regression = read_floats(pack, "prior_from_fit", 1 + fitted_count, identity_count + expression_count)
    return PriorWeights(pack.networks, precision.astype(float), regression.astype(float))
