"""Learns the head's mean, its identity components, its morph targets and the variation that a face does not predict."""

from dataclasses import replace

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist
from sklearn.utils.extmath import randomized_svd

from depth_service.head.eyes import Eyeballs
from depth_service.head.model import HeadModel
from depth_service.head.shape import HeadShape, compute_lip_closure
from rilievo.arrays import Floats, Ints
from rilievo.schemas.blendshapes import BLENDSHAPE_INDICES, BLENDSHAPE_NAMES
from training.facekit import FaceKit
from training.head.skull import compute_ear_distance, compute_neck_height_mm
from training.head.solids import Solid, build_eyeball, build_jaw, build_tongue, find_kit_teeth
from training.head.topology import SkinTopology
from training.template.build import TemplateOnKit
from training.template.skin import find_margins

_IDENTITY_COUNT, _OUTLINE_MODE_COUNT, _SAMPLE_COUNT = 40, 20, 400
_STEP_MM = 1 / 32  # offsets are rounded to this, so that the pack compresses
_MIN_OFFSET_MM = 0.14  # below this, a target's offsets are the kit's noise
# Smooth bumps and a bend of the neck, which the kit's heads lack.
_BUMP_WIDTH_MM, _BUMP_HEIGHT_MM, _NECK_BEND_RADIANS = 60.0, 3.0, 0.12
_TEETH_OPENING = 0.88  # the kit's lower teeth sink faster than its lip, and so never show in an open mouth
_TONGUE_REACH_MM = 44.0
# Kit positions of the face vertices that the teeth follow: the corners of the mouth and the upper lip.
_TEETH_ANCHORS = ((24, -33, 103), (-24, -33, 103), (0, -27, 118))


def learn_head_model(
    kit: FaceKit, kit_template: TemplateOnKit, skin: SkinTopology, rng: np.random.Generator
) -> tuple[HeadModel, list[Solid]]:
    """Return the model, and its parts after the skin."""
    template, tongue = kit_template.template, build_tongue()
    jaws = [build_jaw(kit, is_upper=True), Solid.concatenate([build_jaw(kit, is_upper=False), tongue])]
    solids = [build_eyeball(0), build_eyeball(1), *jaws]
    joined, skin_count = Solid.concatenate(solids), len(skin.mirror_indices)
    eye_count = len(solids[0].vertices) + len(solids[1].vertices)

    kit_points = skin.from_kit @ kit.neutral
    kit_points = (kit_points + kit_points[skin.mirror_indices] * (-1, 1, 1)) / 2
    mean = np.r_[kit_points - kit_template.origin, joined.vertices]
    mean[skin_count + eye_count :] -= kit_template.origin

    def resample_offsets(kit_offsets: Floats) -> Floats:
        on_skin = np.stack([skin.from_kit @ offsets for offsets in kit_offsets])
        on_jaws = [_move_jaw(kit, jaw.vertices, kit_offsets, is_upper=jaw is jaws[0]) for jaw in jaws]
        return np.concatenate([on_skin, np.zeros((len(on_skin), eye_count, 3)), *on_jaws], axis=1)

    is_moving = np.repeat([1, 0, 1], [skin_count, eye_count, len(mean) - skin_count - eye_count])[:, None]
    modes = _remove_face_pose(resample_offsets(kit.identity), mean, len(template.uv)) * is_moving
    targets = np.tensordot(kit.blendshape_units, resample_offsets(kit.expression), 1)
    _clean_targets(targets, kit_points, skin.lips)
    targets[BLENDSHAPE_INDICES["tongueOut"], -len(tongue.vertices) :] = _compute_tongue_offsets(tongue.vertices)

    anchor_vertices, anchor_weights = np.zeros((len(mean), 3), np.int32), np.zeros((len(mean), 3), np.float32)
    anchor_vertices[:skin_count] = skin.anchors.vertices
    anchor_weights[:skin_count] = skin.anchors.weights * ~skin.is_inferred[:, None]
    anchor_vertices[skin_count + eye_count :] = KDTree(kit_points[: len(template.uv)]).query(_TEETH_ANCHORS)[1]
    anchor_weights[skin_count + eye_count :] = (0.25, 0.25, 0.5)
    is_ear = np.zeros(len(mean), bool)
    is_ear[:skin_count] = (compute_ear_distance(kit_points) < 1) & skin.is_inferred

    # Coincident vertices of a solid share the first one's point.
    part_indices = np.repeat(np.arange(len(solids)), [len(solid.vertices) for solid in solids])
    _, first, inverse = np.unique(
        np.c_[part_indices, joined.vertices.round(4) + 0], axis=0, return_index=True, return_inverse=True
    )
    sizes = [(0, 0), (len(skin.uv), len(skin.triangles)), *((len(part.uv), len(part.triangles)) for part in solids)]
    lid_margin = kit_template.topology.from_kit @ find_margins(kit)[0]
    opening = np.flatnonzero((lid_margin > 0.999) & (template.surface.mean[:, 0] > 0))
    pupils = template.pupils[np.argsort(-template.pupils.interpolate(template.surface.mean)[:, 0])]
    samples = np.tensordot(rng.standard_normal((_SAMPLE_COUNT, len(modes))), modes, 1)
    model = HeadModel(
        mean=mean.astype(np.float32),
        identity=_compute_pca(
            np.r_[samples, _mirror_offsets(samples, mean, skin.mirror_indices, eye_count)], _IDENTITY_COUNT
        ),
        targets=round_offsets(targets),
        outline_modes=np.zeros((0, *mean.shape), np.float32),
        face_triangles=template.triangles.astype(np.int32),
        face_eye_openings=np.array([opening, template.mirror_indices[opening]], np.int32),
        anchor_vertices=anchor_vertices,
        anchor_weights=anchor_weights,
        pupil_vertices=pupils.vertices.astype(np.int32),
        pupil_weights=pupils.weights,
        lids=skin.lids.astype(np.int32),
        lips=skin.lips.astype(np.int32),
        is_ear=is_ear,
        point_indices=np.r_[skin.point_indices, skin_count + first[inverse.ravel()]].astype(np.int32),
        triangles=np.r_[skin.triangles, len(skin.uv) + joined.triangles].astype(np.int32),
        uv=np.r_[skin.uv, joined.uv].astype(np.float32),
        part_bounds=np.cumsum(sizes, axis=0),
    )
    eyeballs = Eyeballs(np.zeros((2, 3)))
    for target, weights in zip(model.targets, np.eye(len(targets)), strict=True):
        target[model.eyeballs] = eyeballs.compute_points(model, weights) - eyeballs.compute_points(model, 0 * weights)
    return replace(model, outline_modes=_learn_outline_modes(model, samples, skin.mirror_indices, rng)), solids


def round_offsets(offsets: Floats) -> Floats:
    """Round offsets in mm to `_STEP_MM`, as float32 without negative zeros."""
    return np.asarray(np.rint(offsets / _STEP_MM) * _STEP_MM + 0, np.float32)


def _move_jaw(kit: FaceKit, points: Floats, kit_offsets: Floats, *, is_upper: bool) -> Floats:
    """Return the (K, N, 3) offsets of `points` under the affine map of the kit's teeth in each of `kit_offsets`."""
    left = np.unique(np.concatenate(find_kit_teeth(kit, is_upper=is_upper)))
    teeth = np.r_[left, KDTree(kit.neutral).query(kit.neutral[left] * (-1, 1, 1))[1]]
    design, homogeneous = (np.c_[values, np.ones(len(values))] for values in (kit.neutral[teeth], points))
    return np.asarray(homogeneous @ (np.linalg.pinv(design) @ kit_offsets[:, teeth]))


def _remove_face_pose(offsets: Floats, mean: Floats, face_count: int) -> Floats:
    """Subtract from (K, P, 3) `offsets` the rigid motion that best fits their face, as the face template does."""
    motions = np.array(
        [np.broadcast_to(axis, mean.shape) for axis in np.eye(3)] + [np.cross(a, mean) for a in np.eye(3)]
    )
    amounts = offsets[:, :face_count].reshape(len(offsets), -1) @ np.linalg.pinv(motions[:, :face_count].reshape(6, -1))
    return np.asarray(offsets - np.tensordot(amounts, motions, 1))


def _mirror_offsets(offsets: Floats, mean: Floats, skin_mirror_indices: Ints, eye_count: int) -> Floats:
    teeth_start = len(skin_mirror_indices) + eye_count
    teeth_mirror_indices = teeth_start + KDTree(mean[teeth_start:]).query(mean[teeth_start:] * (-1, 1, 1))[1]
    indices = np.r_[skin_mirror_indices, len(skin_mirror_indices) : teeth_start, teeth_mirror_indices]
    return np.asarray(offsets[:, indices] * (-1, 1, 1))


def _compute_pca(samples: Floats, count: int) -> Floats:
    """Return the (count, P, 3) uncentred principal components of (N, P, 3) `samples`, scaled to unit deviation."""
    _, singular, axes = randomized_svd(samples.reshape(len(samples), -1).astype(np.float32), count, random_state=0)
    return round_offsets((axes * singular[:, None] / np.sqrt(len(samples))).reshape(count, -1, 3))


def _clean_targets(targets: Floats, skin_points: Floats, lips: Ints) -> None:
    """Make the (52, P, 3) `targets` sparse, fix the neck's edge, and make `mouthClose` cancel `jawOpen` at the lips."""
    targets[:, : len(skin_points)] *= (compute_neck_height_mm(skin_points)[:, None] / 30 - 0.05).clip(0, 1)
    targets *= (np.linalg.norm(targets, axis=2, keepdims=True) / _MIN_OFFSET_MM - 1).clip(0, 1)
    targets[[not name.startswith("jaw") for name in BLENDSHAPE_NAMES], len(skin_points) :] = 0
    close, jaw = (BLENDSHAPE_INDICES[name] for name in ("mouthClose", "jawOpen"))
    targets[jaw, len(skin_points) :] *= _TEETH_OPENING
    closed = skin_points[lips] + compute_lip_closure(skin_points[lips])
    targets[close, lips] += compute_lip_closure(closed + targets[close, lips] + targets[jaw, lips])


def _compute_tongue_offsets(tongue: Floats) -> Floats:
    fractions = ((tongue[:, 2] - tongue[:, 2].min()) / np.ptp(tongue[:, 2]))[:, None]
    arch_mm = np.interp(fractions, (0, 0.4, 0.7, 1), (0, 10, 12, 7))
    return np.asarray(fractions * (tongue * (-0.15, 0, 0) + (0, 0, _TONGUE_REACH_MM)) + arch_mm * (0, 1, 0))


def _learn_outline_modes(model: HeadModel, samples: Floats, mirror_indices: Ints, rng: np.random.Generator) -> Floats:
    """Return the principal components of the errors of the regression, on `samples` with bumps and a bent neck."""
    skin, errors = model.mean[: len(mirror_indices)], np.zeros_like(samples)
    centres = skin[rng.choice(model.inferred_indices[~model.is_ear[model.inferred_indices]], 200, replace=False)]
    kernels = np.exp(-cdist(skin, centres, "sqeuclidean") / _BUMP_WIDTH_MM**2)
    face_distances_mm = KDTree(model.face_mean).query(skin)[0][:, None]
    kernels *= _BUMP_HEIGHT_MM * (face_distances_mm / 50).clip(0, 1) / np.linalg.norm(kernels, axis=1, keepdims=True)
    lever_mm = np.maximum(-40 - skin[:, 1:2], 0) * (face_distances_mm / 30).clip(0, 1)
    for error, sample in zip(errors, samples, strict=True):
        head = model.mean + sample
        head[: len(skin)] += kernels @ rng.standard_normal((len(centres), 3))
        head[: len(skin)] += lever_mm * rng.normal(0, _NECK_BEND_RADIANS, 3) * (0, 0, 1)
        predicted = HeadShape.from_face(model, head[: model.face_vertex_count]).points
        error[model.inferred_indices] = (head - predicted)[model.inferred_indices]
    # One side view says nothing about asymmetry.
    errors[:, : len(skin)] = (errors[:, : len(skin)] + errors[:, mirror_indices] * (-1, 1, 1)) / np.sqrt(2)
    return _compute_pca(errors, _OUTLINE_MODE_COUNT)
