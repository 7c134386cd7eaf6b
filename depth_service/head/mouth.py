"""Builds the teeth and the oral cavity of an animated face, whose own surface is closed between the lips.

That surface is 3 mm high at rest, so teeth in its texture would show on closed lips. They are on a separate strip in
front of it instead, which has no height at rest and whose edges follow the lips.
"""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from depth_service.head.crops import decode_jpeg, encode_jpeg
from depth_service.morphable_model.face_pack import FacePack
from depth_service.morphable_model.model import Anchors, find_nearest_anchors
from depth_service.texture.maps import compute_ramp
from rilievo.arrays import Floats, Ints, Pixels
from rilievo.io.meshes.animation import Animation
from rilievo.io.meshes.mesh import Mesh, Texture
from rilievo.io.meshes.rig import Rig
from rilievo.schemas.blendshapes import BLENDSHAPE_INDICES, SIDES

# The landmarks of the line between the lips, from the subject's right to the left.
_LIP_LINE = [61, 78, 95, 88, 178, 87, 14, 317, 402, 318, 324, 308, 291]
_COLUMN_COUNT = 25
_LIP_OFFSETS_MM = np.array([(0, 2.4, 1.8), (0, -2.4, 1.8)])  # from that line to points that move with each lip
_CLEARANCE_MM, _REST_HEIGHT_MM = 0.4, 0.001  # in front of the face; a nonzero height defines the normals
_MIN_GAP_MM = 1.5  # closed lips are fitted with a gap of up to 0.5 mm
# The rows are the upper lip, the edge of the upper teeth, the edge of the lower teeth and the lower lip. These are
# their positions in the gap that a target opens: the jaw separates the teeth, whereas a retracted lip uncovers them.
# The fit attributes half of a smile's gap to the jaw, so a smiling person's jaw separates the teeth less.
_SPEECH_FRACTIONS, _SMILE_FRACTIONS, _RETRACTION_FRACTIONS = np.array(
    [(0, 0.24, 0.8, 1), (0, 0.62, 0.88, 1), (0, 0.95, 0.95, 1)]
)
_SMILES, _SMILE_RANGE = [BLENDSHAPE_INDICES[f"mouthSmile{side}"] for side in SIDES], (0.15, 0.55)
_RETRACTION_PREFIXES = ("mouthUpperUp", "mouthLowerDown", "noseSneer")
# The texture of half of the strip fills the top left corner of the face's, which no triangle uses.
_TILE_SIZE_UV, _TILE_MARGIN = np.array([1 / 8, 1 / 16]), 1 / 16
_ROW_TILE_FRACTIONS = 0.06, 0.44, 0.7, 0.94
# From the midline, as fractions of half of the mouth's width.
_UPPER_TOOTH_EDGES, _LOWER_TOOTH_EDGES = (0, 0.27, 0.48, 0.66, 0.8, 0.91, 1), (0, 0.17, 0.35, 0.54, 0.72, 0.88, 1)
_CHEEK_LANDMARKS = [50, 280, 205, 425, 5, 151]
_LUMINANCE = np.array([0.299, 0.587, 0.114])
_JPEG_QUALITY = 92


def add_mouth_interior(animation: Animation, pack: FacePack) -> Animation:
    """Return the textured `animation` of a face with the strip as its rig's overlay, if the lips part in any frame."""
    rig, texture = animation.rig, animation.rig.mesh.texture
    if texture is None or animation.blendshapes is None or _is_tile_used(texture.uv):
        return animation
    upper, lower = _locate_lips(pack)
    vertex_targets, weights = rig.targets.transpose(1, 0, 2), animation.blendshapes[animation.found]
    upper_targets, lower_targets = (lip.interpolate(vertex_targets).transpose(1, 0, 2) for lip in (upper, lower))
    gaps_mm = weights @ (upper_targets - lower_targets)[:, _COLUMN_COUNT // 2, 1]
    if gaps_mm.max() < _MIN_GAP_MM:
        return animation
    smile = np.average(weights[:, _SMILES].mean(axis=1), weights=gaps_mm**2)
    targets = _compute_targets(upper_targets, lower_targets, rig.target_names, smile)
    line = (upper.interpolate(rig.mesh.vertices) + lower.interpolate(rig.mesh.vertices)) / 2
    rows = [line + np.array([0, -_REST_HEIGHT_MM * row, _CLEARANCE_MM]) for row in range(len(_ROW_TILE_FRACTIONS))]
    jpeg = _paste_tile(texture.jpeg, pack.landmarks.anchors[np.array(_CHEEK_LANDMARKS)].interpolate(texture.uv))
    strip = Mesh(np.concatenate(rows), _build_triangles(), Texture(_build_uv(), jpeg))
    overlay = Rig(strip, rig.target_names, targets, rig.weights)
    mesh = replace(rig.mesh, texture=replace(texture, jpeg=jpeg))
    return replace(animation, rig=replace(rig, mesh=mesh, overlay=overlay))


def _is_tile_used(uv: Floats) -> bool:
    return bool(((uv[:, 0] < _TILE_SIZE_UV[0]) & (uv[:, 1] > 1 - _TILE_SIZE_UV[1])).any())


def _locate_lips(pack: FacePack) -> tuple[Anchors, Anchors]:
    """Return the point of each column on the upper and on the lower lip. They coincide in the corners of the mouth."""
    mean, triangles = pack.template.surface.mean, pack.template.triangles
    landmarks = pack.landmarks.anchors[np.array(_LIP_LINE)].interpolate(mean)
    landmarks = (landmarks + landmarks[::-1] * (-1, 1, 1)) / 2
    x_mm = np.linspace(landmarks[0, 0], landmarks[-1, 0], _COLUMN_COUNT)
    line = np.column_stack([np.interp(x_mm, landmarks[:, 0], values) for values in landmarks.T])
    is_inner = np.r_[0, np.ones(_COLUMN_COUNT - 2), 0][:, None]
    upper, lower = (find_nearest_anchors(mean, triangles, line + is_inner * offset) for offset in _LIP_OFFSETS_MM)
    return upper, lower


def _compute_targets(upper: Floats, lower: Floats, names: Sequence[str], smile: float) -> Floats:
    """Return the strip's (K, V, 3) targets from the (K, columns, 3) ones of the lips, and the mean `smile` weight."""
    jaw_fractions = _SPEECH_FRACTIONS + np.interp(smile, _SMILE_RANGE, (0, 1)) * (_SMILE_FRACTIONS - _SPEECH_FRACTIONS)
    is_retraction = np.array([name.startswith(_RETRACTION_PREFIXES) for name in names])
    fractions = np.where(is_retraction[:, None], _RETRACTION_FRACTIONS, jaw_fractions)[..., None, None]
    taper = 1 - np.linspace(-1, 1, _COLUMN_COUNT)[:, None] ** 6  # the lips meet in a point at each corner
    targets = (upper + lower)[:, None] / 2 + (fractions - 0.5) * taper * (lower - upper)[:, None]
    return np.asarray(targets.reshape(len(names), -1, 3), np.float32)


def _build_triangles() -> Ints:
    indices = np.arange(len(_ROW_TILE_FRACTIONS) * _COLUMN_COUNT).reshape(-1, _COLUMN_COUNT)
    corners = indices[:-1, :-1], indices[1:, :-1], indices[1:, 1:], indices[:-1, 1:]
    return np.stack(corners, axis=2)[..., [0, 1, 2, 0, 2, 3]].reshape(-1, 3).astype(np.int32)


def _build_uv() -> Floats:
    columns = _TILE_MARGIN + (1 - 2 * _TILE_MARGIN) * np.abs(np.linspace(-1, 1, _COLUMN_COUNT))
    offsets = np.stack(np.meshgrid(columns, _ROW_TILE_FRACTIONS), axis=2).reshape(-1, 2) * _TILE_SIZE_UV
    return np.column_stack([offsets[:, 0], 1 - offsets[:, 1]])


def _paste_tile(jpeg: bytes, skin_uv: Floats) -> bytes:
    """Return the face's `jpeg` with the tile, lit like the skin at the (N, 2) `skin_uv`."""
    pixels = decode_jpeg(jpeg)
    columns, rows = (skin_uv * (1, -1) * len(pixels)).astype(int).T
    width, height = np.rint(_TILE_SIZE_UV * len(pixels)).astype(int).tolist()
    tile = _paint_tile(np.median(pixels[rows, columns], axis=0))
    pixels[:height, :width] = cv2.resize(tile, (width, height), interpolation=cv2.INTER_AREA)
    return encode_jpeg(pixels, _JPEG_QUALITY)


def _paint_tile(skin: Floats, size_px: int = 256) -> Pixels:
    """Return half of the mouth as a square, with the exposure and a part of the colour cast of the (3,) `skin`."""
    y, x = (np.mgrid[:size_px, :size_px] + 0.5) / size_px
    x = np.abs(x - _TILE_MARGIN) / (1 - 2 * _TILE_MARGIN)
    upper_lip, upper_edge, lower_edge, lower_lip = _ROW_TILE_FRACTIONS
    upper = _paint_teeth(x, (y - upper_lip) / (upper_edge - upper_lip), _UPPER_TOOTH_EDGES)
    lower = _paint_teeth(x, (y - lower_lip) / (lower_edge - lower_lip), _LOWER_TOOTH_EDGES)
    tongue = compute_ramp(y, upper_edge, lower_edge) * compute_ramp(x, 0.9, 0.2)

    skin_level = float(skin @ _LUMINANCE) + 1
    chroma = (skin + 1) / skin_level
    enamel = min(0.52 * skin_level + 115, 2.2 * skin_level) * chroma ** (0.2, 0.2, 0.5)
    cavity = (0.2 + 0.25 * tongue[..., None]) * skin_level * chroma ** (1.8, 1, 0.7)
    colours = cavity + (upper + 0.7 * lower)[..., None] * (enamel - cavity)
    return np.asarray(colours.clip(0, 255), np.uint8)


def _paint_teeth(x: Floats, heights: Floats, tooth_edges: tuple[float, ...]) -> Floats:
    """Return the brightness, from 0 to 1, of a row of teeth. `heights` are 0 at the lip and 1 at the incisal edge."""
    across = np.abs(2 * (np.interp(x, tooth_edges, range(len(tooth_edges))) % 1) - 1)  # 1 between two teeth
    coverage = compute_ramp(heights + 0.16 * across**4, 1.05, 0.93)
    lip_shadow, cheek_shadow = 0.45 + 0.55 * compute_ramp(heights, -0.15, 0.4), compute_ramp(x, 1.05, 0.25)
    return np.asarray(coverage * lip_shadow * cheek_shadow * (1 - 0.25 * across**6))
