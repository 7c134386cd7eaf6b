"""Predicts shape and displacement with the networks of a face pack."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from depth_service.fitting.equations import FitState, IdentityPrior
from depth_service.fitting.prior.content import OCCLUSION_REGIONS
from depth_service.fitting.prior.preprocessing import CAMERA_FEATURE_COUNT, MIN_INVERSE_DEPTH, PriorInput
from depth_service.fitting.view import ViewParameters
from depth_service.inference.onnx_session import OnnxSession, load_untrusted_session
from depth_service.morphable_model.face_pack import FacePack, PriorWeights
from depth_service.morphable_model.regions import PRIOR_GRID
from rilievo.arrays import Floats


@dataclass(frozen=True)
class ShapePrior:
    """A pack's prior weights, with a session for each of its networks."""

    weights: PriorWeights
    sessions: Mapping[str, OnnxSession]  # by the keys of `weights.networks`

    def predict(self, prior_input: PriorInput, view: ViewParameters) -> FitState:
        """Predict the identity, expression and inverse depth. The pose remains that of `view`."""
        output = self.sessions["prior"](prior_input.tensors).astype(float)
        # A distant face shows no perspective, so the fit's inverse depth is more reliable than the network's.
        if not view.inverse_depth < MIN_INVERSE_DEPTH:
            view = view.with_inverse_depth(math.exp(min(output[-1], 3)))
        return self._build_state(output[:-1], view)

    def predict_from_landmarks(self, identity: Floats, view: ViewParameters) -> FitState:
        """Correct a landmark fit by linear regression, without pixels.

        Only the fitted components are returned: landmarks barely constrain the others, and each costs time in a mesh.
        """
        features = np.concatenate([(1,), identity, view.expression])
        state = self._build_state(features @ self.weights.landmark_regression, view)
        expression = state.views[0].expression[: len(view.expression)]
        return FitState(state.identity[: len(identity)], (replace(view, expression=expression),))

    def predict_displacement(self, prior_input: PriorInput) -> Floats:
        """Return the (H, W) displacement along the normals in mm, on `PRIOR_GRID`."""
        return self.sessions["relief"](prior_input.tensors)

    def build_identity_prior(self, identity: Floats, stiffness: float = 1.0) -> IdentityPrior:
        """Return a normal distribution with the (K,) mean `identity` and `stiffness` times the prior's precision."""
        return IdentityPrior(identity, stiffness * self.weights.precision)

    def _build_state(self, coefficients: Floats, view: ViewParameters) -> FitState:
        identity_count = len(self.weights.precision)
        return FitState(coefficients[:identity_count], (replace(view, expression=coefficients[identity_count:]),))


def load_shape_prior(pack: FacePack, *, is_trusted: bool = True) -> ShapePrior | None:
    """Create the sessions of `pack`, or return None if it has no networks.

    Raises:
        InvalidRequestError: If `is_trusted` is false, and a network is unsafe or has the wrong inputs or output.
    """
    if (weights := pack.prior_weights) is None:
        return None
    networks = weights.networks.items()
    if is_trusted:
        return ShapePrior(weights, {name: OnnxSession(model) for name, model in networks})
    grid_shape, landmarks = (PRIOR_GRID.height, PRIOR_GRID.width), pack.landmark_model
    feature_count = CAMERA_FEATURE_COUNT + landmarks.points.basis.shape[2] + 3 * len(landmarks.indices)
    inputs = PriorInput(np.zeros((*grid_shape, 3), np.uint8), np.zeros(feature_count, np.float32)).tensors
    output_count = pack.template.surface.basis.shape[2] + 1  # all coefficients, and the log inverse depth
    shapes = {"prior": (output_count,), "relief": grid_shape, "hidden": (len(OCCLUSION_REGIONS),)}
    specs = {name: (inputs, shape) for name, shape in shapes.items()}
    specs["content"] = {"picture": inputs["picture"]}, (len(OCCLUSION_REGIONS) + 1,)
    sessions = {name: load_untrusted_session(name, model, *specs[name]) for name, model in networks}
    return ShapePrior(weights, sessions)
