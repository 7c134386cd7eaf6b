"""Uniform resampling of meshes and point clouds."""

import numpy as np
from numba import njit

from rilievo.arrays import Floats, Ints
from rilievo.io.meshes.mesh import Mesh
from rilievo.server.scheduler import run_checkpoint

_MAX_SAMPLES, _BLOCK_TRIANGLES = 400_000, 16_384
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
# Increments of the R2 low-discrepancy sequence, which covers a square more uniformly than random sampling.
_R2_INCREMENTS = np.array([0.7548776662466927, 0.5698402909980532])


def compute_triangle_areas(mesh: Mesh) -> Floats:
    """Return the (F,) triangle areas, in the mesh's units squared."""
    areas = np.empty(len(mesh.triangles), np.result_type(mesh.vertices, np.float32))
    for start in range(0, len(areas), _BLOCK_TRIANGLES):  # the temporary arrays take 170 bytes for each triangle
        run_checkpoint()
        a, b, c = (mesh.vertices[corner] for corner in mesh.triangles[start : start + _BLOCK_TRIANGLES].T)
        areas[start : start + _BLOCK_TRIANGLES] = np.linalg.norm(np.cross(b - a, c - a), axis=1) / 2
    return areas


def sample_surface(mesh: Mesh, triangle_areas: Floats, count: float) -> Floats:
    """Return (N, 3) surface points, distributed in proportion to the (F,) `triangle_areas`.

    N is `count`, capped at `_MAX_SAMPLES`, or 0 if the mesh has no area. The samples do not depend on the mesh's pose.
    """
    count, cumulative_areas = min(int(count), _MAX_SAMPLES), np.cumsum(triangle_areas)
    if not (count and len(cumulative_areas) and cumulative_areas[-1] > 0):
        return np.empty((0, 3))
    sequence = np.arange(count) + 0.5
    triangles = mesh.triangles[np.searchsorted(cumulative_areas, sequence * cumulative_areas[-1] / count)]
    a, b, c = (mesh.vertices[corner] for corner in triangles.T)
    barycentric = sequence[:, None] * _R2_INCREMENTS % 1
    barycentric = np.where(barycentric.sum(axis=1, keepdims=True) > 1, 1 - barycentric, barycentric)
    points: Floats = a + barycentric[:, :1] * (b - a) + barycentric[:, 1:] * (c - a)
    return points


def downsample_voxels(points: Floats, voxel_size: float) -> Floats:
    """Return the (M, 3) means of the (N, 3) points in each occupied voxel. Averaging also reduces noise."""
    return _compute_voxel_means(np.ascontiguousarray(points, np.float64), voxel_size)


@njit(cache=True, nogil=True)
def _compute_voxel_means(points: Floats, voxel_size: float) -> Floats:
    slot_count = 2 << int(np.log2(len(points) + 1) + 1)
    table: Ints = np.full(slot_count, -1, np.int32)
    keys, sums, voxel_count = np.empty(len(points), np.uint64), np.zeros((len(points), 4)), 0
    for index in range(len(points)):
        key = np.uint64(0)
        for axis in range(3):
            key = (key ^ np.uint64(np.int64(np.floor(points[index, axis] / voxel_size)))) * _HASH_MULTIPLIER
            key ^= key >> np.uint64(29)
        slot = np.int64(key & np.uint64(slot_count - 1))
        while table[slot] >= 0 and keys[table[slot]] != key:
            slot = (slot + 1) & (slot_count - 1)
        if table[slot] < 0:
            table[slot], keys[voxel_count] = voxel_count, key
            voxel_count += 1
        for axis in range(3):
            sums[table[slot], axis] += points[index, axis]
        sums[table[slot], 3] += 1
    return sums[:voxel_count, :3] / sums[:voxel_count, 3:]
