"""Remeshes the left half of the skull, ear and neck, up to the outline of the face template."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import scipy.sparse as sparse
from matplotlib.path import Path
from scipy.spatial import Delaunay, KDTree

from rilievo.arrays import Floats, Ints
from training.facekit import FaceKit
from training.template.skin import (
    HalfSkin,
    build_edge_graph,
    find_boundary_edges,
    parameterize_lscm,
    select_largest_component,
)
from training.template.topology import (
    Topology,
    compute_inset_mm,
    compute_skin_weights,
    find_zero_crossings,
    resample_line,
    run_lloyd,
)

_VERTEX_COUNT = 2100
_EAR_EDGE_MM, _OUTLINE_EDGE_MM, _SKULL_EDGE_MM = 2.4, 4.2, 8.0
# The ellipse around the ear in side view, as (y, z) in kit mm.
_EAR_CENTRE, _EAR_RADII = (7.0, 2.0), (34.0, 22.0)
_OVERLAP_MM, _THROAT_X_MM = 12.0, 0.002


@dataclass(frozen=True)
class HalfSkull:
    """A mesh whose vertices are the template's `outline` and then N new ones."""

    outline: Ints  # template vertices, from the chin to the forehead
    from_kit: sparse.csr_array  # (N, kit vertices)
    triangles: Ints
    # These paths and `outline` enclose the mesh. Each starts at the last vertex of the previous one.
    sagittal_path: Ints  # from the forehead to the nape
    neck_path: Ints
    throat_path: Ints


def compute_ear_distance(points: Floats) -> Floats:
    """Return the distance of (N, 3) kit-frame `points` from the ear's centre in side view, which is 1 at its edge."""
    return np.asarray(np.linalg.norm((points[:, 1:] - _EAR_CENTRE) / _EAR_RADII, axis=1))


def build_half_skull(kit: FaceKit, topology: Topology, rng: np.random.Generator) -> HalfSkull:
    """Distribute vertices over the smoothed kit, and triangulate them in a conformal map."""
    skin, kit_selection = _build_half_surface(kit)
    outline = np.unique(find_boundary_edges(topology.triangles))
    outline = outline[topology.flat[outline, 0] > -1e-9]
    outline = outline[np.argsort(np.arctan2(topology.flat[outline, 1], np.abs(topology.flat[outline, 0])))]
    outline_flat = topology.from_kit[outline] @ kit_selection @ skin.flat
    crossings = find_zero_crossings(skin.triangles, compute_neck_height_mm(skin.points), np.c_[skin.flat, skin.points])
    neck = crossings[np.argsort(np.arctan2(np.abs(crossings[:, 2]), -crossings[:, 4] - 15)), :2]
    on_throat = np.flatnonzero((skin.points[:, 0] == _THROAT_X_MM) & (_compute_inset_mm(skin.points) > 1))
    throat = skin.flat[on_throat[np.argsort(skin.points[on_throat] @ (0, 1, 1))]]
    lines = np.linspace(outline_flat[-1], neck[0], 400), neck, np.r_[neck[-1:], throat, outline_flat[:1]]
    sagittal, neck, throat = (resample_line(skin, line, 0, _compute_edge_mm) for line in lines)
    fixed = np.concatenate([outline_flat, sagittal[1:], neck[1:], throat[1:-1]])

    seeds = run_lloyd(skin, fixed, _VERTEX_COUNT, rng, _compute_edge_mm, _compute_inset_mm)
    # A vertex next to the boundary would keep that edge out of the Delaunay triangulation.
    seed_points, fixed_points = (compute_skin_weights(skin, flat) @ skin.points for flat in (seeds, fixed))
    flat = np.r_[fixed, seeds[KDTree(fixed_points).query(seed_points)[0] > 0.65 * _compute_edge_mm(seed_points)]]
    triangles = Delaunay(flat).simplices
    triangles = triangles[Path(fixed).contains_points(flat[triangles].mean(axis=1))]
    triangles = triangles[np.abs(np.linalg.det(flat[triangles[:, 1:]] - flat[triangles[:, :1]])) > 1e-9]
    ends = len(outline) - 1 + np.cumsum([0, len(sagittal) - 1, len(neck) - 1, len(throat) - 1])
    paths = (np.arange(start, stop + 1) % len(fixed) for start, stop in pairwise(ends))
    return HalfSkull(outline, compute_skin_weights(skin, flat[len(outline) :]) @ skin.from_kit, triangles, *paths)


def compute_neck_height_mm(points: Floats) -> Floats:
    """Return the height above the end of the neck, which is lower at the throat, and avoids the shoulders."""
    return np.asarray(points[:, 1] + 122 + 0.42 * points[:, 2] - points[:, 0] ** 2 / 450)


def _compute_face_inset_mm(points: Floats) -> Floats:
    """Return the approximate signed distance from the face's outline in side view, which is positive inside."""
    slopes = (compute_inset_mm(np.add(points, (0, 4, 0))) - compute_inset_mm(points - (0, 4, 0))) / 8
    return np.asarray(compute_inset_mm(points) / np.hypot(1, slopes))


def _compute_inset_mm(points: Floats) -> Floats:
    return np.asarray(np.minimum(-_compute_face_inset_mm(points), compute_neck_height_mm(points)))


def _compute_edge_mm(points: Floats) -> Floats:
    near_ear = _EAR_EDGE_MM + 7 * np.maximum(compute_ear_distance(points) - 1, 0) + 9 * (points[:, 0] < 55)
    near_face = _OUTLINE_EDGE_MM + 0.07 * np.abs(_compute_face_inset_mm(points))
    return np.asarray(np.minimum(np.minimum(near_ear, near_face), _SKULL_EDGE_MM))


def _build_half_surface(kit: FaceKit) -> tuple[HalfSkin, sparse.csr_array]:
    """Return the surface with some overlap at each edge, and the matrix that selects the kit's vertices from it."""
    smooth, linear, triangles = _subdivide_mesh(
        kit.triangles[(kit.triangles < kit.parts["head_and_neck"].stop).all(axis=1)], kit
    )
    points, unsmoothed_x = smooth @ kit.neutral.astype(float), linear @ kit.neutral[:, 0]
    # The conformal map keeps only x = 0 straight, so the throat is offset: pinning both would distort the neck.
    is_midline = np.abs(unsmoothed_x) < 1e-3
    points[is_midline, 0] = _THROAT_X_MM * ((points[is_midline, 1] < 0) & (points[is_midline, 2] > 0))
    is_selected = (unsmoothed_x > -1e-3) & (_compute_inset_mm(points) > -_OVERLAP_MM)
    used, triangles = np.unique(
        select_largest_component(triangles[is_selected[triangles].all(axis=1)]), return_inverse=True
    )
    skin = HalfSkin(smooth[used], points[used], triangles, parameterize_lscm(points[used], triangles), np.zeros((0, 2)))
    return skin, sparse.eye_array(len(kit.neutral), len(points), format="csc")[:, used].tocsr()


def _subdivide_mesh(triangles: Ints, kit: FaceKit) -> tuple[sparse.csr_array, sparse.csr_array, Ints]:
    """Return the weights of one step of Loop subdivision, those of midpoint subdivision, and their triangles."""
    count, identity = len(kit.neutral), sparse.eye_array(len(kit.neutral), format="csr")
    edges, edge_indices = np.unique(
        np.sort(triangles[:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2), axis=1), axis=0, return_inverse=True
    )
    midpoints = (identity[edges[:, 0]] + identity[edges[:, 1]]) / 2
    entries = np.ones(triangles.size), (edge_indices.ravel(), triangles[:, [2, 0, 1]].ravel())
    opposite, graph = (
        sparse.diags_array(1 / matrix.sum(axis=1).clip(1)) @ matrix
        for matrix in (sparse.csr_array(entries, shape=midpoints.shape), build_edge_graph(triangles, count))
    )
    smooth = sparse.vstack([5 / 8 * identity + 3 / 8 * graph, 3 / 4 * midpoints + opposite / 4], format="csr")
    corners = np.c_[triangles, count + edge_indices.reshape(-1, 3)]
    subdivided = corners[:, [0, 3, 5, 1, 4, 3, 2, 5, 4, 3, 4, 5]].reshape(-1, 3)
    return smooth, sparse.vstack([identity, midpoints], format="csr"), subdivided
