"""What a pack's networks detect in the pixels of a face, other than its shape."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from depth_service.fitting.prior.preprocessing import PriorInput
from depth_service.inference.onnx_session import OnnxSession

OCCLUSION_REGIONS = ("eyes", "nose", "mouth")


@dataclass(frozen=True)
class FaceContent:
    """The scores of one face. The defaults mean that a score was not predicted."""

    occlusion: Mapping[str, float] = field(default_factory=dict)  # the occluded fraction, by `OCCLUSION_REGIONS`
    non_human_score: float | None = None  # from 0 for a photo of a human to 1 for an animal, a drawing or a doll


def predict_content(sessions: Mapping[str, OnnxSession], prior_input: PriorInput) -> FaceContent:
    """Run the network `content`, or else `hidden`, which predicts only occlusion. A pack may have neither."""
    tensors = prior_input.tensors
    if "content" in sessions:
        *fractions, score = sessions["content"]({"picture": tensors["picture"]}).tolist()
        return FaceContent(dict(zip(OCCLUSION_REGIONS, fractions, strict=True)), score)
    if "hidden" in sessions:
        return FaceContent(dict(zip(OCCLUSION_REGIONS, sessions["hidden"](tensors).tolist(), strict=True)))
    return FaceContent()
