"""Computes the sparse form of morph targets, and the changes that they make to the vertex normals."""

from typing import NamedTuple

import numpy as np
from numba import njit

from rilievo.arrays import Floats, Ints
from rilievo.io.meshes.mesh import compute_vertex_normals

_MIN_NORMAL_CHANGE = 0.02  # about one degree, which shading does not show


class SparseVectors(NamedTuple):
    """One vector for each vertex, which is zero except at `indices`."""

    indices: Ints  # (N,) ascending
    values: Floats  # (N, 3) float32
    bounds: list[list[float]]  # the minimum and the maximum of each axis, over all vertices


def sparsify_targets(
    vertices: Floats, triangles: Ints, targets: Floats, vertex_range: tuple[int, int], scale: float
) -> list[tuple[SparseVectors, SparseVectors]]:
    """Return each target's offsets times `scale`, and its changes of the normals, for one part of a mesh.

    The part is `vertex_range` of the (V, 3) `vertices` and the (T, V, 3) `targets`. Its `triangles` start at index 0.
    """
    vertices, triangles = np.array(vertices[slice(*vertex_range)], np.float32, order="C"), triangles.astype(np.int32)
    normals = compute_vertex_normals(vertices, triangles).astype(np.float32)
    targets = np.require(targets, np.float32, ["C", "W"])
    arrays = _sparsify_targets(vertices, triangles, normals, targets, vertex_range[0], np.float32(scale))
    offsets, normal_changes = (
        [
            SparseVectors(indices[start:stop], values[start:stop], target_bounds)
            for start, stop, target_bounds in zip(starts[:-1], starts[1:], bounds.tolist(), strict=True)
        ]
        for indices, values, starts, bounds in zip(*arrays, strict=True)
    )
    return list(zip(offsets, normal_changes, strict=True))


@njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def _sparsify_targets(
    vertices: Floats, triangles: Ints, normals: Floats, targets: Floats, first_vertex: int, scale: np.float32
) -> tuple[Ints, Floats, Ints, Floats]:
    """Return the concatenated indices and values, each target's start in them, and its bounds.

    The first axis of each array has the offsets, then the changes of the normals.
    """
    capacity = len(targets) * len(vertices)
    indices, values = np.empty((2, capacity), np.uint32), np.empty((2, capacity, 3), np.float32)
    starts, bounds = np.zeros((2, len(targets) + 1), np.int64), np.zeros((2, len(targets), 2, 3), np.float32)
    is_moved, moved, sums = np.zeros(len(vertices), np.bool_), vertices.copy(), np.zeros_like(vertices)
    moved_count = turned_count = 0
    for target in range(len(targets)):
        offsets = targets[target, first_vertex:]
        for vertex in range(len(vertices)):
            is_moved[vertex] = (offsets[vertex, 0] != 0) | (offsets[vertex, 1] != 0) | (offsets[vertex, 2] != 0)
        for vertex in range(len(vertices)):
            if is_moved[vertex]:
                for axis in range(3):
                    values[0, moved_count, axis] = offsets[vertex, axis] * scale
                    moved[vertex, axis], sums[vertex, axis] = vertices[vertex, axis] + offsets[vertex, axis], 0
                indices[0, moved_count] = vertex
                moved_count += 1
        for index in range(len(triangles) if moved_count > starts[0, target] else 0):
            a, b, c = np.uint32(triangles[index, 0]), np.uint32(triangles[index, 1]), np.uint32(triangles[index, 2])
            if is_moved[a] | is_moved[b] | is_moved[c]:
                ux, uy, uz = moved[b, 0] - moved[a, 0], moved[b, 1] - moved[a, 1], moved[b, 2] - moved[a, 2]
                vx, vy, vz = moved[c, 0] - moved[a, 0], moved[c, 1] - moved[a, 1], moved[c, 2] - moved[a, 2]
                x, y, z = uy * vz - uz * vy, uz * vx - ux * vz, ux * vy - uy * vx
                for corner in (a, b, c):
                    sums[corner, 0] += x
                    sums[corner, 1] += y
                    sums[corner, 2] += z
        for vertex in indices[0, starts[0, target] : moved_count]:
            length = np.sqrt(sums[vertex, 0] ** 2 + sums[vertex, 1] ** 2 + sums[vertex, 2] ** 2) + np.float32(1e-20)
            squared_change = np.float32(0)
            for axis in range(3):
                values[1, turned_count, axis] = change = sums[vertex, axis] / length - normals[vertex, axis]
                squared_change += change * change
                moved[vertex, axis] = vertices[vertex, axis]
            indices[1, turned_count] = vertex
            turned_count += int(squared_change > _MIN_NORMAL_CHANGE**2)
        starts[0, target + 1], starts[1, target + 1] = moved_count, turned_count
        for kind in range(2):
            start, stop = starts[kind, target], starts[kind, target + 1]
            _measure_bounds(values[kind, start:stop], len(vertices), bounds[kind, target])
    return indices, values, starts, bounds


@njit(cache=True, nogil=True, fastmath=True)
def _measure_bounds(values: Floats, vertex_count: int, bounds: Floats) -> None:
    for axis in range(3):
        low = high = values[0, axis] if len(values) == vertex_count else np.float32(0)
        for index in range(len(values)):
            low, high = min(low, values[index, axis]), max(high, values[index, axis])
        bounds[0, axis], bounds[1, axis] = low, high
