"""Computes a face's embedding with the built-in network or with that of an uploaded pack."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np
from pydantic import BaseModel, Field, ValidationError

from depth_service.embedding.crops import CROP_PX, EYE_DISTANCE_PX, EYE_ROW_PX, CaptureConditions, FaceCrop
from depth_service.embedding.restoration import restore_crop
from depth_service.inference.onnx_session import OnnxSession, load_untrusted_session
from rilievo.arrays import Floats, Pixels
from rilievo.errors import InvalidRequestError
from rilievo.io.packs import Pack
from rilievo.schemas.models import EMBEDDING_MODEL, EMBEDDING_MODEL_SHA256
from rilievo.server.cores import map_with_spare_core, run_in_background

_NETWORK_NAME = "embedding"
# The low-pass filter is at full strength for a sharp frontal face, and off for a blurred or a turned one.
_BLURRED_SHARPNESS, _FULL_SHARPNESS = 1.35, 2.0
_FRONTAL_YAW_DEGREES, _TURNED_YAW_DEGREES = 15, 35
_SINGLE_PASS_SIZE_PX, _SINGLE_PASS_SHARPNESS, _SINGLE_PASS_YAW_DEGREES = 110, 1.5, 25
_SINGLE_PASS_FILTER_RATIO = 0.55


class EmbeddingParameters(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """The `parameters` in the manifest of an embedding pack. Pixels are those of the network's input."""

    input_px: int = Field(ge=16, le=512)
    eye_distance_px: float = Field(gt=0)  # between the eye centres of a frontal face
    eye_row_px: float
    embedding_size: int = Field(ge=2, le=2048)
    max_mated_distance: float = Field(gt=0)  # Euclidean; two photos that are farther apart show two people
    unit_length: bool = True  # whether to normalise the network's output
    low_pass_px: float = Field(0, ge=0, le=16)  # the Gaussian sigma of the mirrored pass


_DLIB_PARAMETERS = EmbeddingParameters(
    input_px=150,
    eye_distance_px=EYE_DISTANCE_PX,
    eye_row_px=EYE_ROW_PX - 36,
    embedding_size=128,
    max_mated_distance=0.52,
    unit_length=False,
    low_pass_px=2.4,
)


@dataclass(frozen=True)
class FaceEmbedder:
    """One embedding network. It is thread-safe."""

    name: str
    sha256: str
    parameters: EmbeddingParameters
    session: OnnxSession

    @classmethod
    def from_dlib_graph(cls, graph: bytes) -> "FaceEmbedder":
        """Create the built-in embedder from the output of `convert_to_onnx`."""
        return cls(EMBEDDING_MODEL, EMBEDDING_MODEL_SHA256, _DLIB_PARAMETERS, OnnxSession(graph))

    @classmethod
    def from_pack(cls, pack: Pack) -> "FaceEmbedder":
        """Validate an uploaded pack of kind `embedding`, or raise `InvalidRequestError`."""
        try:
            parameters = EmbeddingParameters.model_validate(pack.manifest.parameters)
        except ValidationError as error:
            detail = error.errors()[0]
            raise InvalidRequestError(f"The pack's parameter '{detail['loc'][0]}': {detail['msg']}.") from error
        if _NETWORK_NAME not in pack.networks:
            raise InvalidRequestError(f"The pack has no network '{_NETWORK_NAME}'. Add it as {_NETWORK_NAME}.onnx.")
        inputs = {"image": np.full((1, 3, parameters.input_px, parameters.input_px), 128, np.float32)}
        graph, output_shape = pack.networks[_NETWORK_NAME], (parameters.embedding_size,)
        session = load_untrusted_session(_NETWORK_NAME, graph, inputs, output_shape)
        return cls(pack.manifest.name, pack.sha256, parameters, session)

    def compute_embedding(self, crop: FaceCrop, *, is_probe: bool = False) -> Floats:
        """Return the (D,) mean of the network's outputs for the restored crop and for its filtered mirror image.

        The low-pass filter brings a sharp sample closer to the small and blurred probes of the same person. An easy
        probe gets `compute_single_pass` instead.
        """
        if is_probe and _has_wide_margin(crop.conditions):
            return self.compute_single_pass(crop)
        pixels, sigma_px = self._prepare_input(crop), self._choose_low_pass_px(crop.conditions)
        get_mirrored_output = run_in_background(lambda: self._run_network(pixels[:, ::-1], sigma_px))
        return (self._run_network(pixels, 0) + get_mirrored_output()) / 2

    def compute_single_pass(self, crop: FaceCrop) -> Floats:
        """Approximate `compute_embedding` in half the time, by one pass with a weaker filter."""
        sigma_px = _SINGLE_PASS_FILTER_RATIO * self._choose_low_pass_px(crop.conditions)
        return self._run_network(self._prepare_input(crop), sigma_px)

    def compute_embeddings(self, crops: Sequence[FaceCrop], *, is_probe: bool = False) -> Floats:
        """Return the (N, D) embeddings of `crops`."""
        return np.stack(map_with_spare_core(partial(self.compute_embedding, is_probe=is_probe), crops))

    def _prepare_input(self, crop: FaceCrop) -> Pixels:
        size, step = self.parameters.input_px, EYE_DISTANCE_PX / self.parameters.eye_distance_px
        left, top = (CROP_PX - 1 - step * (size - 1)) / 2, EYE_ROW_PX - step * self.parameters.eye_row_px
        to_crop, flags = np.array([(step, 0, left), (0, step, top)]), cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        pixels = restore_crop(crop)
        return np.asarray(cv2.warpAffine(pixels, to_crop, (size, size), flags=flags, borderMode=cv2.BORDER_REPLICATE))

    def _choose_low_pass_px(self, conditions: CaptureConditions) -> float:
        sharp_weight = np.interp(conditions.sharpness, (_BLURRED_SHARPNESS, _FULL_SHARPNESS), (0, 1))
        frontal_weight = np.interp(abs(conditions.pose[0]), (_FRONTAL_YAW_DEGREES, _TURNED_YAW_DEGREES), (1, 0))
        return self.parameters.low_pass_px * math.sqrt(sharp_weight * frontal_weight)

    def _run_network(self, pixels: Pixels, low_pass_px: float) -> Floats:
        pixels = np.asarray(cv2.GaussianBlur(pixels, (0, 0), low_pass_px)) if low_pass_px else pixels
        output = self.session({"image": np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)})
        return output / max(float(np.linalg.norm(output)), 1e-12) if self.parameters.unit_length else output


def _has_wide_margin(conditions: CaptureConditions) -> bool:
    """Return whether a face is so large, sharp and frontal that its mated score is far above any threshold."""
    is_frontal = abs(float(conditions.pose[0])) < _SINGLE_PASS_YAW_DEGREES
    return is_frontal and conditions.size_px > _SINGLE_PASS_SIZE_PX and conditions.sharpness > _SINGLE_PASS_SHARPNESS
