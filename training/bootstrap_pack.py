"""Builds the bootstrap face pack from procedural renders alone. Later steps use it to fit real photos."""

from dataclasses import replace

import numpy as np

from depth_service.detection.detector import FaceDetector, NetworkSpec
from depth_service.detection.landmarks import Landmarks, locate_landmarks
from depth_service.geometry.cameras import build_head_rotation
from depth_service.inference.sessions import LandmarkNetwork
from depth_service.io.pyramid import ImagePyramid, RegionOfInterest
from depth_service.morphable_model.face_pack import FacePack
from rilievo.arrays import Floats, Pixels
from rilievo.io.packs import DEFAULT_FACE_PACK
from training.context import TrainingContext
from training.landmark_anchors import Observation, find_landmark_mirror_indices, learn_anchors
from training.render.light import sample_light
from training.render.painted import paint_skins
from training.render.renderer import build_centred_view, render_head, sample_appearance, sample_background

_RENDER_COUNT, _SKIN_COUNT, _SIZE = 600, 24, 288
_INITIAL_REGION = RegionOfInterest(_SIZE / 2, _SIZE / 2, 0.9 * _SIZE)


def build_bootstrap_pack(context: TrainingContext) -> FacePack:
    """Return the template with learned landmark anchors and no shape prior, as a cached step."""
    return context.run_step("bootstrap_pack", lambda rng: _train_pack(context, rng))


def compute_kit_expression_offsets(context: TrainingContext, weights: Floats) -> Floats:
    """Return the template's (V, 3) offsets in mm for the kit's (53,) expression `weights`."""
    kit_offsets = np.tensordot(weights.astype(np.float32), context.kit.expression, 1)
    return np.asarray(context.kit_template.topology.from_kit @ kit_offsets)


def _train_pack(context: TrainingContext, rng: np.random.Generator) -> FacePack:
    template, landmarker = context.kit_template.template, context.sessions.landmarker
    skins = paint_skins(context.kit, context.kit_template, _SKIN_COUNT, rng)

    def render_face(face: Floats, angles: Floats, skin: Pixels, harshness: float) -> tuple[ImagePyramid, Observation]:
        view = build_centred_view(angles, 1000 / rng.uniform(0.4, 1.6), 1.05, _SIZE, np.zeros(0))
        light = sample_light(context.skies, build_head_rotation(*angles), rng, harshness)
        appearance, background = sample_appearance(skin, rng), sample_background(_SIZE, rng)
        image = render_head(context.head, face, appearance, light, view, background)
        return ImagePyramid.from_pixels(image), Observation(face, view, np.zeros(0))

    def detect_landmarks(photo: ImagePyramid) -> Landmarks:
        return locate_landmarks(landmarker, photo, locate_landmarks(landmarker, photo, _INITIAL_REGION).region)

    gape = context.kit.get_action_weights("gape")
    open_mouth = template.surface.mean + compute_kit_expression_offsets(context, 0.3 * gape)
    symmetric = [detect_landmarks(render_face(open_mouth, np.zeros(3), skin, 0)[0]).points for skin in skins]
    mirror_indices = find_landmark_mirror_indices(np.mean(symmetric, 0))
    detector = FaceDetector(context.sessions, NetworkSpec(mirror_indices, LandmarkNetwork.ATTENTION))
    observations = []
    for index in range(_RENDER_COUNT):
        face = template.compute_neutral(rng.standard_normal(template.surface.identity_count))
        offsets = compute_kit_expression_offsets(context, context.kit.sample_expression(rng))
        face = face + offsets * (rng.random() < 0.35)
        photo, truth = render_face(face, rng.normal(size=3) * (18, 8, 4), skins[index % _SKIN_COUNT], 0.6)
        observations += [Observation(face, truth.view, landmarks.points) for landmarks in detector.detect(photo)[:1]]
    anchors = replace(learn_anchors(template, mirror_indices, observations), network=detector.spec.network)
    return FacePack(DEFAULT_FACE_PACK, template, anchors)
