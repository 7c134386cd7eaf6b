"""Builds the whole head of a fitted face, and the rig of either region."""

from dataclasses import replace
from functools import partial

import numpy as np

from depth_service.geometry.cameras import Pose
from depth_service.head.crops import SegmentedView, decode_jpeg
from depth_service.head.model import load_head_model
from depth_service.head.outline import fit_outlines, is_side_view
from depth_service.head.shape import HeadShape, compute_face_targets, solve_weights
from depth_service.head.texture import build_head_texture
from depth_service.inference.sessions import ImageSession
from depth_service.morphable_model.eyelids import BLINK_INDICES
from depth_service.morphable_model.fitted_face import FaceView, FittedFace
from rilievo.arrays import Floats
from rilievo.io.meshes.animation import Animation
from rilievo.io.meshes.mesh import Mesh, Texture
from rilievo.io.meshes.rig import Rig
from rilievo.schemas.blendshapes import BLENDSHAPE_COUNT, BLENDSHAPE_NAMES
from rilievo.server.cores import run_in_background

# The label `unfit` of an npz, for which a gallery rejects it.
HEAD_REJECTION = "A whole head is mostly inferred, so it identifies nobody. Fit it with region=face."
_MAX_OPEN_BLINK_WEIGHT = 0.55


class HeadBuilder:
    """Builds the head of `face` in head-frame mm. `segmenter` separates the person from the photos' backdrops.

    The model applies to the face at the size at which it was fitted, so `ipd_mm` scales the whole head uniformly.
    """

    def __init__(self, face: FittedFace, segmenter: ImageSession, has_texture: bool = True) -> None:
        (model := load_head_model()).require_face_topology(face.triangles)
        self.face, self._has_texture = face, has_texture
        segment_views = partial(_segment_views, face, segmenter)
        self._get_views = run_in_background(segment_views) if has_texture else segment_views
        self._shape = shape = HeadShape.from_face(model, face.neutral / face.scale)
        if any(map(is_side_view, face.views)):
            side_views = [view for view in self._get_views() if is_side_view(view.view)]
            self._shape = replace(shape, points=shape.points + fit_outlines(model, shape.points, side_views))

    def build_mesh(self, view: FaceView | None = None) -> Mesh:
        """Return the head with the expression of `view`, or the neutral head."""
        get_points = run_in_background(lambda: self._compute_points(view))
        texture = self.build_texture(view)
        return replace(self._shape.model.build_mesh(get_points()), texture=texture)

    def build_rig(self, view: FaceView | None = None) -> Rig:
        """Return the neutral head with its morph targets, whose default weights are the expression of `view`."""
        get_rig = run_in_background(lambda: self.build_untextured_rig(view))
        texture = self.build_texture()
        return replace(get_rig(), mesh=replace(get_rig().mesh, texture=texture))

    def build_untextured_rig(self, view: FaceView | None) -> Rig:
        """Return the result of `build_rig` without its texture."""
        mesh = self._shape.model.build_mesh(self._compute_points(None))
        return Rig(mesh, BLENDSHAPE_NAMES, self._shape.compute_targets(self.face.scale), get_weights(self.face, view))

    def build_texture(self, view: FaceView | None = None) -> Texture | None:
        """Return the atlas with the eyes and mouth of `view`, or the neutral one; None for an untextured head."""
        if not (self._has_texture and (texture := (view and view.texture) or self.face.texture)):
            return None
        frontal_view = min(self.face.views, key=lambda view: view.pose.rotation[2, 2])
        is_open = get_weights(self.face, frontal_view)[BLINK_INDICES] < _MAX_OPEN_BLINK_WEIGHT
        jpeg = build_head_texture(self._shape.points, decode_jpeg(texture.jpeg), is_open, self._get_views())
        return Texture(self._shape.model.uv, jpeg)

    def apply_to_animation(self, animation: Animation) -> Animation:
        """Return the `animation` of this face with the rig of the whole head."""
        if animation.blendshapes is None:
            found = animation.found
            weights, gaze = np.full((len(found), BLENDSHAPE_COUNT), np.nan, np.float32), np.zeros((len(found), 2, 2))
            components = animation.rig.targets / self.face.scale
            weights[found], gaze[~found] = (
                solve_weights(self._shape.model, components, animation.expression[found]),
                np.nan,
            )
            animation = replace(animation, blendshapes=weights, gaze=gaze)
        return replace(animation, rig=self.build_rig(), extras={**animation.extras, "unfit": np.array(HEAD_REJECTION)})

    def _compute_points(self, view: FaceView | None) -> Floats:
        points, scale = self._shape.points, self.face.scale
        if view:
            points = self._shape.compute_expressive_points(get_weights(self.face, view), view.vertices / scale)
        return np.float32(scale) * points


def _segment_views(face: FittedFace, segmenter: ImageSession) -> list[SegmentedView]:
    """Return the views that have a crop, with poses for the unscaled head."""
    views = (replace(view, pose=Pose(view.pose.rotation, view.pose.translation / face.scale)) for view in face.views)
    return [SegmentedView.from_view(view, view.crop, segmenter) for view in views if view.crop]


def build_face_rig(face: FittedFace, view: FaceView | None, texture: Texture | None) -> Rig:
    """Return the neutral face with its morph targets, whose default weights are the expression of `view`."""
    (model := load_head_model()).require_face_topology(face.triangles)
    targets = np.float32(face.scale) * compute_face_targets(model, face.neutral / face.scale)
    return Rig(Mesh(face.neutral, face.triangles, texture), BLENDSHAPE_NAMES, targets, get_weights(face, view))


def get_weights(face: FittedFace, view: FaceView | None) -> Floats:
    """Return the (52,) blendshape weights of `view`, or zeros for None."""
    if view is None:
        return np.zeros(BLENDSHAPE_COUNT)
    if view.expression:
        return view.expression.blendshapes
    offsets = (view.vertices - face.neutral) / face.scale
    return np.asarray(solve_weights(load_head_model(), offsets[None], np.ones((1, 1)))[0])
