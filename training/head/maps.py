"""Draws the parts of a head's texture that are the same for everyone: masks, ears, hair strands, eyes and mouth."""

from collections.abc import Callable

import numpy as np
from matplotlib.path import Path
from scipy.ndimage import distance_transform_edt, gaussian_filter, map_coordinates
from scipy.spatial import KDTree

from depth_service.fitting.unwrapping import rasterize_uv_chart
from depth_service.head.atlas import EYE_BOXES, FACE_BOX, MOUTH_BOX, get_pixel_slices
from depth_service.head.irises import IRIS_RADIUS_MM, PATCH_MM_PER_PX
from depth_service.head.model import EYE_RADIUS_MM, HeadModel, TextureMaps
from depth_service.morphable_model.model import Anchors, MorphableModel, find_nearest_anchors
from rilievo.arrays import Array, Floats, Ints, Pixels
from rilievo.io.meshes.mesh import compute_vertex_normals
from training.head.loops import LID_MARGIN, LIP_MARGIN
from training.head.solids import SPHERE_DEGREES, SPHERE_UV_RADII, Solid
from training.render.head import SKY_DIRECTIONS, compute_shadow_mask
from training.template.skin import find_boundary_edges

_COARSE_PX, _FINE_PX = 256, 1024
# A short haircut in side view, as (z, y) in head-frame mm: forehead, temple, sideburn, around the ear, nape.
_HAIRLINE = [
    (0, 104), (-45, 101), (-62, 90), (-70, 70), (-84, 50), (-96, 34), (-99, 12), (-108, 12), (-112, 36), (-126, 46),
    (-144, 42), (-155, 22), (-157, -5), (-168, -32), (-185, -44), (-300, -46), (-300, 300), (0, 300),
]  # fmt: skip
_CROWN_MM = np.array([0.0, 128.0, -175.0])
_FEATHER_MM = 9.0
_SCLERA_RGB, _CORNER_RGB = np.array([232, 226, 220]), np.array([214, 168, 160])
_WATERLINE_RGB, _MUCOSA_RGB = np.array([176, 112, 108]), np.array([150, 66, 68])
_PUPIL_RADIUS_MM = 1.9


def draw_texture_maps(
    model: HeadModel, template: MorphableModel, solids: list[Solid], rng: np.random.Generator
) -> TextureMaps:
    """Return the maps for `model`, whose parts after the skin are `solids`."""
    points, skin_triangles = model.mean, model.triangles[: model.part_bounds[1, 1]]

    def create_baker(size_px: int, triangles: Ints) -> Callable[[Floats], Floats]:
        chart = rasterize_uv_chart(model.uv, triangles, size_px)
        nearest = tuple(distance_transform_edt(~chart.covered, return_distances=False, return_indices=True))
        return lambda values: chart.interpolate(values.reshape(len(values), -1))[nearest]

    def bake_values(values: Floats, baker: Callable[[Floats], Floats]) -> Floats:
        return baker(values[model.point_indices]).squeeze()

    coarse, fine = (create_baker(size_px, skin_triangles) for size_px in (_COARSE_PX, _FINE_PX))
    is_inferred = np.isin(np.arange(len(points)), model.inferred_indices)
    outline = points[find_boundary_edges(template.triangles)]
    outline_distances_mm = KDTree(np.linspace(outline[:, 0], outline[:, 1], 8).reshape(-1, 3)).query(points)[0]
    outside_mm = outline_distances_mm * np.where(is_inferred, 1, -1)
    ear_distances_mm = KDTree(points[model.is_ear]).query(points)[0]
    hair_mm = _compute_polygon_inset_mm(points[:, [2, 1]], np.array(_HAIRLINE, float))
    hair = _smooth_step(hair_mm, -6, 8) * _smooth_step(ear_distances_mm, -1, 6)
    on_scalp = _smooth_step(hair_mm, -32, -14) * _smooth_step(points[:, 1] - 0.4 * points[:, 2], 22, 42)
    rim = 1 - _smooth_step(outside_mm, 0, np.interp(points[:, 1], (-20, 40), (32, 22)))

    # The ear protrudes from the surface that its surroundings span.
    protrusion = _smooth_step(np.abs(points[:, 0]) - np.interp(points[:, 1], (-30, 10, 45), (64, 72, 77)), 0, 9)
    redness = (
        model.is_ear * (0.35 + 0.65 * protrusion) * _smooth_step(KDTree(points[~model.is_ear]).query(points)[0], 0, 6)
    )
    tint = 1 + np.outer(redness, (0.02, -0.07, -0.06))
    occlusion = (1 - _compute_sky_fraction(model)) * _smooth_step(outside_mm, 0, 28)
    lid_blur = np.zeros(len(points))
    lid_blur[model.lids[:, 1 : LID_MARGIN + 1]] = (
        _compute_upper_lid_weights(model) * np.linspace(0.5, 3, LID_MARGIN).clip(0, 1)[:, None]
    )
    fine_points = bake_values(points, fine)
    mottling = 0.012 * _sample_noise(fine_points / 5, rng) + 0.012 * _sample_noise(fine_points / 1.1, rng)
    mouth = Solid.concatenate(solids[2:])
    mouth_colours = np.r_[np.zeros((len(model.uv) - len(mouth.uv), 3)), mouth.colours]
    mouth_box = create_baker(_FINE_PX, model.triangles[model.part_bounds[3, 1] :])(mouth_colours)

    def to_face_uv(targets: Floats) -> Floats:
        anchors = find_nearest_anchors(template.surface.mean, template.triangles, targets.reshape(-1, 3))
        return anchors.interpolate(template.uv).reshape(*targets.shape[:-1], 2).astype(np.float32)

    x, y = np.abs(template.surface.mean[:, 0]), template.surface.mean[:, 1]
    is_bare = ((x > 40) & (y > -25) & (y < 18)) | ((x < 30) & (y > 62) & (y < 72))
    is_brow = (x > 15) & (x < 45) & (y > 46) & (y < 58)
    eye_patch_uv, eye_patch_mask = _build_eye_patches(model, to_face_uv)
    strands = _draw_strands(fine_points, rng)
    eye_colours, iris_gains = _draw_eye(2 * round(_FINE_PX * EYE_BOXES[0][2]), rng)
    interior_vertices, interior_source_uv, interior_weights, interior_colours = _list_interior_vertices(model)
    return TextureMaps(
        _to_bytes(255 * bake_values(hair, coarse)),
        _to_bytes(255 * bake_values(on_scalp * _smooth_step(ear_distances_mm, 2, 12), coarse)),
        _to_bytes(255 * bake_values(rim, coarse)),
        _to_bytes(128 * bake_values(tint, coarse)),
        _to_bytes(128 * (1 - 0.45 * bake_values(occlusion, fine) + mottling)),
        _to_bytes(128 + 4 * np.rint(10 * strands)),
        _to_bytes(255 * _smooth_step(-bake_values(outside_mm, fine), 0, _FEATHER_MM))[
            get_pixel_slices(FACE_BOX, _FINE_PX)
        ],
        _to_bytes(255 * bake_values(lid_blur, fine))[get_pixel_slices(FACE_BOX, _FINE_PX)],
        _to_bytes(mouth_box[get_pixel_slices(MOUTH_BOX, _FINE_PX)]),
        eye_colours,
        iris_gains,
        eye_patch_uv,
        eye_patch_mask,
        np.asarray(template.uv[None, is_bare]),
        template.uv[None, is_brow],
        interior_vertices,
        interior_source_uv,
        interior_weights,
        interior_colours,
    )


def _to_bytes(values: Floats) -> Pixels:
    return np.rint(values).clip(0, 255).astype(np.uint8)


def _smooth_step(values: Array, start: float | Floats, stop: float | Floats) -> Floats:
    fractions = np.clip((values - start) / (stop - start), 0, 1)
    return np.asarray(fractions**2 * (3 - 2 * fractions))


def _compute_polygon_inset_mm(points: Floats, polygon: Floats) -> Floats:
    boundary = np.linspace(polygon, np.roll(polygon, 1, axis=0), 100).reshape(-1, 2)
    return np.asarray(KDTree(boundary).query(points)[0] * np.where(Path(polygon).contains_points(points), 1, -1))


def _compute_sky_fraction(model: HeadModel) -> Floats:
    """Return the (P,) cosine-weighted fraction of the sky that each point of the skin sees."""
    normals = compute_vertex_normals(model.mean, model.skin_triangles)
    centred = model.mean + np.array([0, -15, 45])
    is_lit = np.array([compute_shadow_mask(centred, normals, model.skin_triangles, ray) for ray in SKY_DIRECTIONS]).T
    cosines = np.maximum(normals @ SKY_DIRECTIONS.T, 0) + 1e-9
    return np.asarray((cosines * is_lit).sum(axis=1) / cosines.sum(axis=1))


def _sample_noise(coordinates: Floats, rng: np.random.Generator) -> Floats:
    """Return noise of unit deviation at (..., D) `coordinates`, with features of about one unit."""
    lattice = rng.standard_normal((64,) * coordinates.shape[-1])
    noise = map_coordinates(lattice, np.moveaxis(coordinates, -1, 0), order=1, mode="grid-wrap")
    return np.asarray(noise / noise.std())


def _draw_strands(points: Floats, rng: np.random.Generator) -> Floats:
    """Return noise at (H, W, 3) `points` that is stretched along the great circles through the crown."""
    centre = np.array([0, 50, -120])
    axis, directions = (v / np.linalg.norm(v, axis=-1, keepdims=True) for v in (_CROWN_MM - centre, points - centre))
    directions = directions + 0.012 * np.dstack([_sample_noise(points / 14, rng) for _ in range(3)])
    cosines = (directions @ axis).clip(-1, 1)[..., None]
    around = directions - cosines * axis
    around /= np.linalg.norm(around, axis=2, keepdims=True)
    along = np.arccos(cosines)
    strands, locks = (
        _sample_noise(around * density + along * axis * rate, rng) for density, rate in ((130, 14), (34, 6))
    )
    return np.asarray(0.9 * strands + 0.4 * locks)


def _draw_eye(size_px: int, rng: np.random.Generator) -> tuple[Pixels, Pixels]:
    """Return the colours of the sclera and pupil, and the gains on the colours of the iris's centre and rim."""
    u, v = np.meshgrid(np.linspace(-1, 1, size_px), np.linspace(1, -1, size_px))
    polar, azimuth = np.radians(np.interp(np.hypot(u, v), SPHERE_UV_RADII, SPHERE_DEGREES)), np.arctan2(v, u)
    radii_mm = EYE_RADIUS_MM * np.sin(np.minimum(polar, np.pi / 2))
    circle = np.dstack([np.cos(azimuth), np.sin(azimuth), radii_mm / 30])
    fibres = 0.13 * _sample_noise(22 * circle, rng) + 0.08 * _sample_noise(7 * circle * (1, 1, 4), rng)
    iris = 1 - _smooth_step(radii_mm, IRIS_RADIUS_MM - 0.3, IRIS_RADIUS_MM + 0.35)
    limbus = 1 - 0.5 * _smooth_step(radii_mm, IRIS_RADIUS_MM - 1.1, IRIS_RADIUS_MM - 0.1)
    pupil, rim = (
        1 - _smooth_step(radii_mm, _PUPIL_RADIUS_MM - 0.15, _PUPIL_RADIUS_MM + 0.2),
        _smooth_step(radii_mm, 2.9, 4.2),
    )
    gains = (iris * limbus * (1 - pupil) * (1 + fibres))[..., None] * np.dstack([1 - rim, rim])
    veins = gaussian_filter(np.abs(_sample_noise(9 * circle * (1, 1, 2), rng)) < 0.07, 0.7, output=float)
    redness = _smooth_step(np.degrees(polar), 30, 75) * 0.8 + 0.5 * veins * _smooth_step(np.degrees(polar), 30, 55)
    # The upper lid shades the eye, and real-time renderers do not compute that.
    shading = 1 - 0.32 * _smooth_step(radii_mm * np.sin(azimuth), -1, 5) - 0.22 * _smooth_step(radii_mm, 6.5, 12.5)
    sclera = (_SCLERA_RGB + redness[..., None] * (_CORNER_RGB - _SCLERA_RGB)) * shading[..., None]
    return _to_bytes(sclera * (1 - iris[..., None]) + 10 * pupil[..., None]), _to_bytes(128 * gains)


def _build_eye_patches(model: HeadModel, to_face_uv: Callable[[Floats], Floats]) -> tuple[Floats, Array]:
    pupils = Anchors(model.pupil_vertices, model.pupil_weights).interpolate(model.mean)
    x, y = np.meshgrid(np.arange(-13, 13.01, PATCH_MM_PER_PX), np.arange(6, -6.01, -PATCH_MM_PER_PX))
    patches, masks = [], []
    for pupil, margin in zip(pupils, model.mean[model.lids[:, LID_MARGIN]], strict=True):
        grid = np.dstack([x, y]) + pupil[:2]
        near = model.face_mean[np.linalg.norm(model.face_mean - pupil, axis=1) < 20]
        depths = near[KDTree(near[:, :2]).query(grid, 3)[1], 2].mean(axis=2)
        patches.append(to_face_uv(np.dstack([grid, depths])))
        masks.append(_compute_polygon_inset_mm(grid.reshape(-1, 2), margin[:, :2]).reshape(x.shape) > 1)
    return np.array(patches), np.array(masks)


def _compute_upper_lid_weights(model: HeadModel) -> Floats:
    """Return a (C,) weight for each column of an eye's loops: 1 along the upper lid, and 0 on the lower."""
    return np.asarray((2 * np.sin(2 * np.pi * np.arange(model.lids.shape[2]) / model.lids.shape[2])).clip(0, 1))


def _list_interior_vertices(model: HeadModel) -> tuple[Ints, Floats, Floats, Floats]:
    """Return the `interior_` maps: each loop inside a margin fades from the colour outside it to that of flesh."""
    lash_gains = 1 - np.outer((0, 0.4, 0.55, 0.55, 0.55), _compute_upper_lid_weights(model))
    lid_source = np.array([1, 1, 1, 0.7, 0.45])[:, None] * lash_gains
    lid_flesh = (np.array([0, 0, 0, 0.14, 0.32])[:, None] * lash_gains)[..., None] * _WATERLINE_RGB
    lip_source = np.array([0.95, 0.8, 0.45, 0.15, 0, 0, 0, 0, 0, 0])[:, None]
    lip_flesh = np.array([0, 0.1, 0.4, 0.62, 0.7, 0.62, 0.55, 0.48, 0.4, 0.3])[:, None, None] * _MUCOSA_RGB
    # The loops, the points whose colours they take, the weights of those, and the colours added.
    openings = [
        (lids[LID_MARGIN - 2 :], lids[np.minimum(np.arange(-2, 3), 0) + LID_MARGIN], lid_source, lid_flesh)
        for lids in model.lids
    ]
    openings.append((model.lips[LIP_MARGIN:], model.lips[LIP_MARGIN - 1], lip_source, lip_flesh))
    tables = []
    for loops, sources, weights, flesh in openings:
        table = np.dstack([*np.broadcast_arrays(loops, sources, weights), np.broadcast_to(flesh, (*loops.shape, 3))])
        (apex,) = np.setdiff1d(model.skin_triangles[np.isin(model.skin_triangles, loops[-1]).any(axis=1)], loops)
        tables += [table.reshape(-1, 6), np.array([[apex, apex, 0, *(flesh[-1, 0] / 2)]])]
    rows = np.concatenate(tables).astype(np.float32)
    vertices, sources = model.vertex_indices[rows[:, :2].astype(int)].T
    source_uv = (model.uv[sources] - FACE_BOX[:2]) / np.subtract(FACE_BOX[2:], FACE_BOX[:2])
    return vertices, source_uv[None].astype(np.float32), rows[:, 2], rows[:, 3:]
