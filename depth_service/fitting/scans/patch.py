"""Crops a scan to the region around one face, and measures distances from a surface to it."""

from dataclasses import dataclass

import numpy as np
import scipy

from depth_service.geometry.points import compute_triangle_areas, downsample_voxels, sample_surface
from depth_service.geometry.transforms import SimilarityTransform
from rilievo.arrays import Floats, Ints, Mask
from rilievo.io.meshes.mesh import Mesh
from rilievo.server.scheduler import run_checkpoint

_BOX_MIN_MM, _BOX_MAX_MM = np.array([-105, -135, -125]), np.array([105, 120, 30])
_SPACING_MM = 1.1
_MIN_POINTS = 200


@dataclass(frozen=True)
class SurfaceDistances:
    """Correspondences from N surface points to the scan."""

    along_normal_mm: Floats  # (N,) signed distance along each normal
    nearest: Ints  # (N,) indices into the patch's points
    is_valid: Mask  # (N,) false over a hole, where the offset to the nearest point is mostly tangential


@dataclass(frozen=True)
class ScanPatch:
    """The uniformly resampled points of a scan around one face, in an approximate head frame."""

    frame: SimilarityTransform  # from the patch's frame to the scan's
    tree: "scipy.spatial.KDTree"
    spacing_mm: Floats  # (N,) local point spacing

    @classmethod
    def from_scan(cls, scan: Mesh, frame: SimilarityTransform) -> "ScanPatch | None":
        """Crop `scan` to a head-sized box in `frame`. Returns None if fewer than `_MIN_POINTS` points remain."""
        vertices = frame.to_head(scan.vertices)
        outcodes = np.zeros(len(vertices), np.uint8)  # a bit for each side of the box that a vertex is beyond
        for values, min_mm, max_mm in zip(vertices.T, _BOX_MIN_MM, _BOX_MAX_MM, strict=True):
            outcodes = outcodes << 2 | (values < min_mm).view(np.uint8) << 1 | (values > max_mm).view(np.uint8)
        a, b, c = outcodes[scan.triangles].T
        cropped = Mesh(vertices, scan.triangles.compress(a & b & c == 0, axis=0))
        areas = compute_triangle_areas(cropped)
        samples = sample_surface(cropped, areas, areas.sum() / _SPACING_MM**2)
        samples = samples[((samples > _BOX_MIN_MM) & (samples < _BOX_MAX_MM)).all(axis=1)]
        run_checkpoint()
        points = downsample_voxels(np.concatenate([vertices.compress(outcodes == 0, axis=0), samples]), _SPACING_MM)
        if len(points) < _MIN_POINTS:
            return None
        tree = scipy.spatial.KDTree(points, balanced_tree=False, compact_nodes=False)
        # Density varies slowly, so it is estimated at a sparse subset of the points.
        spacing = np.full(len(points), _SPACING_MM)
        if len(samples) < _MIN_POINTS:
            probes = downsample_voxels(points, 8.0)
            probes = points[tree.query(probes)[1]]
            nearest_probes = scipy.spatial.KDTree(probes).query(points)[1]
            spacing = (tree.query(probes, [9])[0][:, 0] / 1.6)[nearest_probes].clip(_SPACING_MM, 6)
        return cls(frame, tree, spacing)

    def measure_distances(
        self, transform: SimilarityTransform, points: Floats, normals: Floats, max_distance_mm: float
    ) -> SurfaceDistances:
        """Find the nearest scan point within `max_distance_mm` of each of the (N, 3) head-frame `points`.

        `transform` maps the points to the patch's frame, and `normals` are their (N, 3) unit normals.
        """
        # An exact nearest-neighbour query is slow for distant points, and an approximate one is sufficient.
        distances, nearest = self.tree.query(transform.to_scan(points), eps=0.05, distance_upper_bound=max_distance_mm)
        nearest = np.minimum(nearest, self.tree.n - 1)
        offsets = transform.to_head(self.tree.data[nearest]) - points
        normal_mm = np.einsum("nc,nc->n", offsets, normals)
        tangential_mm = np.sqrt(np.maximum(np.einsum("nc,nc->n", offsets, offsets) - normal_mm**2, 0))
        is_valid = np.isfinite(distances) & (tangential_mm < 1.2 * self.spacing_mm[nearest] + 0.8 * np.abs(normal_mm))
        return SurfaceDistances(normal_mm, nearest, is_valid)
